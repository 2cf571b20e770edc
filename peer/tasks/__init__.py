"""What a run teaches: how records become samples, and samples a loss."""
