"""GLEN: one T5 gives each document a short identifier, and retrieves by generating it."""
