"""Find the layers worth rewriting in a Keras model, and run the model with others in their place."""
