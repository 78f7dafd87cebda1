"""Files that Keras 2 saved: rebuilt in Keras 3, and judged by tf-keras in a child process."""
