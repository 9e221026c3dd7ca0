"""Upkeep of a store: measuring it, verifying it, and deleting what is no longer needed."""
