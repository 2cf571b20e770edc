"""Encodes a contribution as bytes, and merges those of a group into one result.

A codec's arithmetic is torch code that runs wherever the values lie, and only packing into bytes is the host's.
Decoding and merging use single multiplies, adds and divides, which IEEE 754 fixes to the bit on every CPU and GPU.
"""
