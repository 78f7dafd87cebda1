"""What is inside a saved model, and the rebuilding in Keras 3 of one that Keras 2 saved."""
