"""Integer-only files: a model as a graph of the few operations that microcontrollers and NPUs have."""
