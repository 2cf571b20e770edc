"""The protocol: its records, its messages and all its decisions. Nothing here does I/O or reads a clock.

A run has one signed history. A step commits whole or not at all, and work counts only when an adopted record names it.
Partitions may fork the history, and a fixed rule heals it. Begin with node.py, and then roles/ and round.py.
"""
