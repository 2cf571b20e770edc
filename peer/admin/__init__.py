"""This package holds the founder's commands, and the client with which a command visits a run without joining it.

A change is kept in the founder's folder before it is sent, and one that reaches no peer is reported as such.
"""
