"""This package holds a peer's keys, and decides whom it admits.

Only a holder of an invite that the founder has signed enters a private run, and no secret is sent to prove that.
"""
