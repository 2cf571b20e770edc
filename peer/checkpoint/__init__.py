"""This package keeps a run's state on disk: backups, the journal, downloads and the branches that were given up.

A kill or a full disk leaves the last good state whole, and nothing that is read is unpickled.
"""
