"""`monitor`: testing each batch of new images for drift. `run.py` starts it."""
