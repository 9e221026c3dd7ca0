"""OOD detectors as scikit-learn estimators, and the ways to choose beta. Arrays in, arrays out."""

from typing import TYPE_CHECKING

import lazy_loader

from farfield.detectors.registry import RIVALS

if TYPE_CHECKING:
    from farfield.detectors.directions import Directions as Directions
    from farfield.detectors.few_shot import FewShot as FewShot
    from farfield.detectors.fused import Fused as Fused
    from farfield.detectors.mahalanobis import Mahalanobis as Mahalanobis
    from farfield.detectors.regression import BetaRegressor as BetaRegressor
    from farfield.detectors.rivals import *  # noqa: F403
    from farfield.detectors.selectors import beta_targets as beta_targets
    from farfield.detectors.selectors import choose_betas as choose_betas
    from farfield.detectors.selectors import id_only_beta as id_only_beta
else:  # not a stub file as in the other packages, so that the registry names the rivals
    __getattr__, __dir__, __all__ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "directions": ["Directions"],
            "few_shot": ["FewShot"],
            "fused": ["Fused"],
            "mahalanobis": ["Mahalanobis"],
            "regression": ["BetaRegressor"],
            "rivals": [rival.estimator for rival in RIVALS.values()],
            "selectors": ["beta_targets", "choose_betas", "id_only_beta"],
        },
    )
