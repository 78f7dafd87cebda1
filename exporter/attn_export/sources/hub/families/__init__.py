"""One file a family: its config keys, its tensor names and its tokenizer. None imports TensorFlow."""
