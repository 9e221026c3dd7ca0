"""A feature store and pipeline for out-of-distribution detection."""

from typing import TYPE_CHECKING

from farfield.lazy import lazy_exports

if TYPE_CHECKING:
    from farfield import anchoring, detectors, errors, evaluation, geometry, report
    from farfield.deploy import Detector, export, load_detector
    from farfield.flows.launch import run
    from farfield.query import Results, open_store

__all__ = [
    "Detector",
    "Results",
    "anchoring",
    "detectors",
    "errors",
    "evaluation",
    "export",
    "geometry",
    "load_detector",
    "open_store",
    "report",
    "run",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "run": "flows.launch",
        **dict.fromkeys(("Results", "open_store"), "query"),
        **dict.fromkeys(("Detector", "export", "load_detector"), "deploy"),
        **dict.fromkeys(("anchoring", "detectors", "errors", "evaluation", "geometry", "report")),
    },
)
