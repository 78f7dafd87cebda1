"""Files that hold tensors and no model."""
