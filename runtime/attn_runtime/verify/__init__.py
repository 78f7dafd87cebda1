"""Compare a model file's answers with the original's."""
