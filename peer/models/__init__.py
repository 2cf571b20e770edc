"""Builds a run's transformers model from its settings and files, and writes it out for others to open.

`ModelFactory` is the way in. Every peer builds the same architecture from the files that the founder wrote, and frozen
pretrained weights are checked against the founder's hashes.
"""
