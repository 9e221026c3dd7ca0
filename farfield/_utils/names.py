"""The fixed vocabulary that study files, steps and queries share."""

VARIANTS = ("md", "rmd", "mmd")
"""The Mahalanobis detectors, each of which has a beta."""

FUSED = "fused"
"""The detector that a model's `fuse` adds."""

FEW_SHOT = "few_shot"
"""The detector that known outliers add."""

TRIMMED = "_trimmed"
"""Ends the name of a detector that is fitted without train's stray rows."""

LAST_LAYER, INNER_LAYER = "last", "inner"
"""The `part` in the catalog of the fused detector's steps for each of its two layers."""

SELECTORS = ("standard", "plus_plus", "id_only", "transfer", "regression", "oracle")
"""The ways to choose beta, from those that see nothing to the one that sees the answer."""

NEW_MODEL = "regression_new_model"
"""The regression under the stricter protocol, in which it has seen neither the OOD set nor the model."""

OOD_METRICS = ("auroc", "aupr_in", "aupr_out", "fpr95", "fpr95_openood")

FPR_MEANINGS = {
    "fpr95": "the share of OOD accepted when 95% of ID is accepted",
    "fpr95_openood": "the share of ID rejected when 95% of OOD is rejected",
}

CORRUPTIONS = (
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "gaussian_blur",
    "motion_blur",
    "fog",
    "snow",
    "brightness",
    "contrast",
    "pixelate",
    "jpeg",
)
CIFAR_STRENGTHS = "cifar-10-c/"
"""Precedes the kind of a corruption that has the strengths of CIFAR-10-C. It is part of stored keys."""

EXPORT_CARD, EXPORT_ARRAYS = "detector.json", "arrays.safetensors"
"""The two files that every export has."""

TRAIN, VAL, CALIBRATION = "train", "val", "calibration"

REVIEWED = "reviewed"
"""The set of the outliers that reviews name."""

PLAIN = "plain"
"""Under `whiten_first`, the part that is fitted at beta = 0 on the rows as they are."""


def beta_name(beta: float) -> str:
    """Format a beta as a catalog names it: `-1.25`, `0`, `1`."""
    return f"{beta + 0.0:.6f}".rstrip("0").rstrip(".")
