"""Declares what users can set, and turns their flags and config files into settings.

Each setting is declared once, with its default, help, limits and scope. A value is checked by the same rules whether it
comes from a flag, a file or Python. Nothing here imports torch, so a mistake is told at once.
"""
