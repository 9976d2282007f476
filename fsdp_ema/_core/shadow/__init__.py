"""The averaged tensors, and how each stays with its live tensor when the model changes."""
