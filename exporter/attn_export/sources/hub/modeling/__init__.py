"""Build a described architecture as Keras layers, filled from the checkpoint."""
