"""The network process, the only importer of hivemind, and the link to it."""
