"""How each operation of the whole sequence is done on new positions only."""
