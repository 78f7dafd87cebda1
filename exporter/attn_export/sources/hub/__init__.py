"""Hugging Face checkpoints, rebuilt in Keras without PyTorch."""
