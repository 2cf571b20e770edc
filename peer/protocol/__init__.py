"""The round protocol as data and decisions. Nothing here does I/O or reads a clock."""
