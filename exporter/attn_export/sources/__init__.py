"""Sources. Each yields an `Original`; `opening.open_source` picks among them."""
