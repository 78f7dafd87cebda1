"""`deploy`: copy a bundle to a board over ssh, set it up there, check it and time it."""
