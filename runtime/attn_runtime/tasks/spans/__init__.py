"""Tasks that answer with stretches of a text of any length: entities, answers and chunks."""
