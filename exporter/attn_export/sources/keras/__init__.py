"""Keras models, live or saved."""
