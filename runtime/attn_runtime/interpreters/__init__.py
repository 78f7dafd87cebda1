"""From checked arrays to a model file's answers, on whichever interpreter is here."""
