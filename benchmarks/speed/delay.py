"""Holds packets back between pairs of tap devices, for kernels without netem. Usage: delay.py SECONDS PAIRS."""

import collections
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000


def tap(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TAP | IFF_NO_PI))
    return descriptor


seconds, other, held = float(sys.argv[1]), {}, collections.deque()
for number in range(int(sys.argv[2])):
    near, far = tap(f"near{number}"), tap(f"far{number}")
    other |= {near: far, far: near}
readable = []
while sys.stdin not in readable:  # until it is closed
    for descriptor in readable:
        held.append((time.monotonic() + seconds, other[descriptor], os.read(descriptor, 2**16)))
    while held and held[0][0] <= time.monotonic():
        os.write(*held.popleft()[1:])
    readable = select.select([sys.stdin, *other], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]
