"""OOD metrics, intervals, calibration, thresholds and linear probes. Arrays in, arrays out."""

from typing import TYPE_CHECKING

from farfield.lazy import lazy_exports

if TYPE_CHECKING:
    from farfield.evaluation.bootstrap import bootstrap_intervals
    from farfield.evaluation.calibration import reliability_curve, smooth_ece
    from farfield.evaluation.ood import ood_metrics
    from farfield.evaluation.probes import linear_probe
    from farfield.evaluation.threshold import Threshold

__all__ = [
    "Threshold",
    "bootstrap_intervals",
    "linear_probe",
    "ood_metrics",
    "reliability_curve",
    "smooth_ece",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Threshold": "threshold",
        "bootstrap_intervals": "bootstrap",
        "linear_probe": "probes",
        "ood_metrics": "ood",
        "reliability_curve": "calibration",
        "smooth_ece": "calibration",
    },
)
