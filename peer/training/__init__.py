"""The training peer: a causal language model, its text and its loop."""
