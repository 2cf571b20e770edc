"""What a peer reports: its events, its console and logs, each step's figures, hints, and how the run stands.

This package only observes. Nothing in it changes a replica, speaks to another peer, or waits for a reader.
"""
