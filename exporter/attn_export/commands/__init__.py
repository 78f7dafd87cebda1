"""The commands that start from a finished bundle."""
