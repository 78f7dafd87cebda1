"""Write text with a language model, a token at a time."""
