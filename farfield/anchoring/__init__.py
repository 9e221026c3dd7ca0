"""Anchored networks and Random Anchor Masking (RAM), for any PyTorch training loop."""

from typing import TYPE_CHECKING

from farfield.lazy import lazy_exports

if TYPE_CHECKING:
    from farfield.anchoring.anchored import Anchored, Prediction, draw_anchors
    from farfield.anchoring.perturbation import sensitivity

__all__ = ["Anchored", "Prediction", "draw_anchors", "sensitivity"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Anchored": "anchored",
        "Prediction": "anchored",
        "draw_anchors": "anchored",
        "sensitivity": "perturbation",
    },
)
