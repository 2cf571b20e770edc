"""The auxiliary peer, which applies every step without training, and so can serve, watch and publish a run.

Its slow work is done by background jobs, so that no round waits for it.
"""
