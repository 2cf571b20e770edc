"""Moves snapshots, past steps and the run's files between peers, while the run goes on.

As in BitTorrent, a snapshot comes in hashed shards from several donors at once. A failure costs only what is in flight.
"""
