"""Extensible Tokenization: a small model compresses the context that a frozen decoder reads."""
