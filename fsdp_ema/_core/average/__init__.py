"""One average: counting its steps, the life cycle of its tensors, its stored form, and loading."""
