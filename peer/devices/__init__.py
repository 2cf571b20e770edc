"""The device that a peer computes on: choosing it, trying it, its precision, and its share of memory.

These choices belong to each machine. No other peer has to agree with them.
"""
