"""Ours beside the stock tools. docs/benchmarks.md has the method and the results."""
