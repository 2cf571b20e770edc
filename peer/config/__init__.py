"""What users can set, and how flags and config files become settings. Never imports torch."""
