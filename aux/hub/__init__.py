"""This package publishes checkpoints on the Hugging Face Hub, and resumes a run from there.

Each checkpoint is one commit, and none replaces a better one or drops a change of the founder's.
"""
