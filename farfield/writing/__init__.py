"""The one way to write an output: a table, a page, features, a study file or an export.

`kinds` recognises earlier outputs, `destinations` decides what may be replaced, and `atomic` replaces it
whole or not at all.
"""

from farfield.writing.destinations import Destination, input_paths, writing

__all__ = ["Destination", "input_paths", "writing"]
