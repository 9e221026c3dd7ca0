"""OOD detectors as scikit-learn estimators, and the ways to choose beta. Arrays in, arrays out."""

from typing import TYPE_CHECKING

from farfield.lazy import lazy_exports

if TYPE_CHECKING:
    from farfield.detectors.directions import Directions
    from farfield.detectors.id_only import id_only_beta
    from farfield.detectors.mahalanobis import Mahalanobis
    from farfield.detectors.regression import BetaRegressor
    from farfield.detectors.rivals import GEN, KNN, SCALE, Energy, MaxLogit, MaxSoftmax, NNGuide, ViM
    from farfield.detectors.selectors import beta_targets, choose_betas

__all__ = [
    "GEN",
    "KNN",
    "SCALE",
    "BetaRegressor",
    "Directions",
    "Energy",
    "Mahalanobis",
    "MaxLogit",
    "MaxSoftmax",
    "NNGuide",
    "ViM",
    "beta_targets",
    "choose_betas",
    "id_only_beta",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Mahalanobis": "mahalanobis",
        "Directions": "directions",
        "BetaRegressor": "regression",
        "id_only_beta": "id_only",
        **dict.fromkeys(("beta_targets", "choose_betas"), "selectors"),
        **dict.fromkeys(
            ("GEN", "KNN", "SCALE", "Energy", "MaxLogit", "MaxSoftmax", "NNGuide", "ViM"), "rivals"
        ),
    },
)
