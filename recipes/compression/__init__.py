"""Trains a small model to compress the context that a frozen decoder reads.

It follows Extensible Tokenization (Shao et al., 2024, "Flexibly Scaling Large Language Models Contexts Through
Extensible Tokenization"). While the decoder is frozen, only the compressor is exchanged and saved.
"""
