"""Sites are the layers whose weights a plan replaces. Find them, and run a model with them replaced."""
