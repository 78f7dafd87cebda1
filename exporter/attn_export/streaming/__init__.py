"""Turn a causal forward pass into a step: the same operations on new positions only, against a cache."""
