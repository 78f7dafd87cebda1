"""Feed a causal model a few positions at a time."""
