"""This computer: what it is, and child processes on it. Nothing here needs numpy."""
