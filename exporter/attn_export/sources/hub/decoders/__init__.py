"""Language models that write text, as plain causal Keras models over a whole sequence."""
