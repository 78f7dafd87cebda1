"""tf-keras, in a child process, as the judge of a file that Keras 2 saved."""
