"""--integer-only: one attention layer with int8 input and output and no float tensor in between."""
