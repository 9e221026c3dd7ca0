"""Reading a study's results. A query never computes a step and never writes."""

from farfield.query.results import Results, open_store

__all__ = ["Results", "open_store"]
