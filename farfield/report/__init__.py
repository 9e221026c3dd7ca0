"""The HTML report, and its figures as functions for notebooks. Each takes `Results` and gives a
matplotlib Figure."""

from farfield.report.detection import (
    accuracy_against_fpr,
    best_betas,
    fpr_against_beta,
    fpr_by_class,
    predicted_against_best,
    roc_curves,
    score_histograms,
)
from farfield.report.geometry import ablation, correlation_map, lid_slope, ratios, separation, shifts, spectra
from farfield.report.page import write_report
from farfield.report.safety import accuracy_by_severity, learning_curves, reliability, sensitivity

__all__ = [
    "ablation",
    "accuracy_against_fpr",
    "accuracy_by_severity",
    "best_betas",
    "correlation_map",
    "fpr_against_beta",
    "fpr_by_class",
    "learning_curves",
    "lid_slope",
    "predicted_against_best",
    "ratios",
    "reliability",
    "roc_curves",
    "score_histograms",
    "sensitivity",
    "separation",
    "shifts",
    "spectra",
    "write_report",
]
