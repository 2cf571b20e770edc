"""CollaborativeOptimizer, and the replica of the run that it keeps."""
