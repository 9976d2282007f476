"""Taking a state, and writing it as one checkpoint."""
