"""A model as a set of named tensors: finding, watching, filtering and swapping them."""
