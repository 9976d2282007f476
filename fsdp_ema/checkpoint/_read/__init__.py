"""Reading one checkpoint, and planning its load."""
