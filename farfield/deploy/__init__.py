"""Exported detectors. Loading and using one needs no store, Prefect or Dask."""

from typing import TYPE_CHECKING

from farfield.lazy import lazy_exports

if TYPE_CHECKING:
    from farfield.deploy.detector import Detector, Verdict, load_detector
    from farfield.deploy.exporting import export

__all__ = ["Detector", "Verdict", "export", "load_detector"]
__getattr__ = lazy_exports(
    __name__, {"export": "exporting", **dict.fromkeys(("Detector", "Verdict", "load_detector"), "detector")}
)
