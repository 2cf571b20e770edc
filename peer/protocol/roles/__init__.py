"""The roles that a node can have. Each runs until it knows what should follow, and node.py makes the transition."""
