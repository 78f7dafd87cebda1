"""The original: the Keras model to export, and how to run, trace and watch it without changing it."""
