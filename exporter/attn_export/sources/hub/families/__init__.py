"""One file a family: where its tensors are, and which stem and head it has."""
