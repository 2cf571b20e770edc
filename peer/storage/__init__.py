"""Writes and hashes files, and calls the Hub, for the packages above.

A file is replaced whole or not at all, and a failure of the disk or the Hub becomes one line for the user.
"""
