"""The maths of an audit: stray rows, near copies and wrong labels, from rows at length 1."""
