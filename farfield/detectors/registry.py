"""The rival detectors by name, and what each needs. Planning reads this, so it imports nothing heavy."""

from dataclasses import dataclass

from farfield.errors import InputError


class NotApplicableError(InputError):
    """The detector is not defined for these features."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a detector needs besides the rows that it scores."""

    logits: bool = False
    head: bool = False
    """The head's weight and bias, so that precomputed logits are not enough."""
    fits_train: bool = False
    """The train rows, to learn a state from."""
    train_logits: bool = False
    """The logits of the train rows."""
    positive_logits: bool = False
    """Top logits above zero, since it multiplies by them. Negative ones would invert its score."""
    labels: bool = False
    """The labels of the train rows."""
    searches_train: bool = False
    """The train rows while it scores, so an export holds them."""

    @property
    def train(self) -> bool:
        """Return whether the detector needs the train rows at all."""
        return self.fits_train or self.searches_train


@dataclass(frozen=True)
class BuiltIn:
    """A rival. `estimator` names its class in `rivals/`, and a `default` one runs without being listed."""

    estimator: str
    needs: Needs
    default: bool = False


RIVALS = {
    "msp": BuiltIn("MaxSoftmax", Needs(logits=True), default=True),
    "max_logit": BuiltIn("MaxLogit", Needs(logits=True), default=True),
    "energy": BuiltIn("Energy", Needs(logits=True), default=True),
    "gen": BuiltIn("GEN", Needs(logits=True), default=True),
    "knn": BuiltIn("KNN", Needs(searches_train=True)),
    "vim": BuiltIn(
        "ViM", Needs(logits=True, head=True, fits_train=True, train_logits=True, positive_logits=True)
    ),
    "nnguide": BuiltIn(
        "NNGuide",
        Needs(logits=True, fits_train=True, train_logits=True, positive_logits=True, searches_train=True),
    ),
    "scale": BuiltIn("SCALE", Needs(logits=True, head=True, fits_train=True)),
    "react": BuiltIn("ReAct", Needs(logits=True, head=True, fits_train=True)),
    "ash": BuiltIn("ASH", Needs(logits=True, head=True, fits_train=True)),
    "fdbd": BuiltIn("FDBD", Needs(logits=True, head=True, fits_train=True)),
    "nci": BuiltIn("NCI", Needs(logits=True, head=True, fits_train=True)),
    "neco": BuiltIn("NECO", Needs(logits=True, fits_train=True, positive_logits=True)),
    "she": BuiltIn("SHE", Needs(logits=True, fits_train=True, train_logits=True, labels=True)),
}
DEFAULT_RIVALS = tuple(name for name, rival in RIVALS.items() if rival.default)
