"""Trains one T5 to give each document a short identifier, and to retrieve documents by generating it.

It follows GLEN (Lee et al., 2023, "GLEN: Generative Retrieval via Lexical Index Learning"). Each of the two phases is a
run of its own.
"""
