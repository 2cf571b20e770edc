"""Whole runs on a virtual clock, with the real protocol node in every peer.

Only what lies round a node is modelled: `machine` is its driver and its disk, `replica` its model and training loop,
and `world` the clock and the links. `rules` checks every step, `script` plays a history from a text file, and `chaos`
plays a random one. The same seed gives the same history.
"""
