"""Assemble a bundle out of sight, verify it, and put it in place in one step."""
