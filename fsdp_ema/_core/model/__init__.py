"""A model as a set of named tensors: finding, filtering, watching and swapping them."""
