"""The network process: starts p2pd, and takes the main process's notes until it is told to leave or is orphaned."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

import msgspec

from potluck.peer.errors import PotluckError, UsageError, one_line
from potluck.peer.network import ipc
from potluck.peer.protocol import notes
from potluck.peer.protocol.notes import Note
from potluck.peer.startup import slow_imports

_ORPHAN_GRACE_SECONDS = 3


def _end_with(parent: int) -> None:
    """A closed socket says so sooner, but the parent's forked workers may hold it open, and our loop may hang."""
    while os.getppid() == parent:
        time.sleep(0.25)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)  # our own session, which holds p2pd too


async def _serve(connection: socket.socket) -> None:
    with slow_imports():  # and so they come after the watch on the parent
        from potluck.peer.network.main import NetworkProcess

    reader, writer = await asyncio.open_unix_connection(sock=connection)
    decoder = msgspec.msgpack.Decoder(ipc.ToNetwork)

    def tell(note: Note) -> None:
        if not writer.is_closing():
            writer.write(ipc.frame(note))

    async def listen(handle: Callable[[ipc.ToNetwork], None]) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(ipc.HEADER_BYTES), "little")
                handle(decoder.decode(await reader.readexactly(size)))
        handle(ipc.Leave(linger=0))

    process = NetworkProcess(tell)
    process.tasks.spawn(listen(process.handle))
    try:
        await process.live()
    except PotluckError as error:
        tell(ipc.Failed(str(error), usage=isinstance(error, UsageError)))
    except Exception as error:  # noqa: BLE001 - a bug, of which the main process must hear
        traceback.print_exc()
        tell(notes.Lost(f"it failed: {one_line(error)}"))
    with contextlib.suppress(ConnectionError):
        await writer.drain()
    os._exit(0)  # tearing down torch would take longer than all the rest of leaving


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # every stream takes a descriptor here, and two in p2pd
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if most == resource.RLIM_INFINITY else most, most))
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    # A service manager signals every process at once; the main process needs us until it has left.
    signal.signal(signal.SIGTERM, lambda *_: None)
    asyncio.run(_serve(socket.socket(fileno=descriptor)))


if __name__ == "__main__":
    main()
