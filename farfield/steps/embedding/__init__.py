"""Embedding images. `planner` decides what to copy and what to compute, and `worker` does it."""
