"""The network process, which runs a protocol node over hivemind, and the main process's link to it.

This is the only package that imports hivemind. It carries out what the node decides, and checks every byte that it
receives before that is stored. It admits no peer that has not shown that it belongs to the run.
"""
