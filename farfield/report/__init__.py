"""The HTML report, and its figures as functions from `Results` to a matplotlib Figure.

A figure raises `NotComputedError` if the study has no data for it.
"""

from typing import TYPE_CHECKING

from farfield.report.drawing import FIGURES
from farfield.report.page import write_report as write_report

if TYPE_CHECKING:
    from farfield.report.detection import *  # noqa: F403
    from farfield.report.geometry import *  # noqa: F403
    from farfield.report.maps import *  # noqa: F403
    from farfield.report.safety import *  # noqa: F403
else:
    globals().update({name: entry.draw for name, entry in FIGURES.items()})
    __all__ = [*FIGURES, "write_report"]
