"""Defines what a run teaches: how records become samples, and samples a loss.

`base.Task` is the interface, for the built-in tasks and for a user's own. A run carries only its task's name, so it
cannot make a volunteer run code that the volunteer has not installed or named.
"""
