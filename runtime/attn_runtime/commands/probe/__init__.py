"""Two tiny int8 attention models, with the answer that they must give, for `doctor`."""
