"""How a contribution becomes bytes, and how those of a group become one result.

Decoding uses only single NumPy multiplies, adds and divides, which IEEE 754 fixes to the bit on every processor.
"""
