"""The training peer, and all that any peer needs."""
