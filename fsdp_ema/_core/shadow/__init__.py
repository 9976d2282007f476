"""The averaged tensors, and how each stays paired with its live tensor when the model changes."""
