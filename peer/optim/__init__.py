"""The optimizer: a replica of the run's shared state, its two sync modes, and the engine that keeps it in step.

A step is applied whole or not at all, and from the same bytes at every peer.
"""
