"""What a peer keeps in its output folder."""
