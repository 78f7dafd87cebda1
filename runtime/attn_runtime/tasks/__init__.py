"""From what people have, such as text, to arrays, and from outputs to answers."""
