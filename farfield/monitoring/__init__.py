"""`monitor`: testing each batch of new images for drift. `watch.py` starts it."""
