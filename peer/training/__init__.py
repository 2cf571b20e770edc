"""The training peer: its model, its samples, its hardware and its loop."""
