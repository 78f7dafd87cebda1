"""Decide, in NumPy alone, which numbers go into the file. Both formats get the same plan."""
