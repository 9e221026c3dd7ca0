"""A run's recommendation, under the study's names and with its basis in words."""

import dataclasses
import itertools
from dataclasses import dataclass

from farfield._utils.names import FEW_SHOT, FUSED, TRAIN
from farfield.detectors.registry import RIVALS
from farfield.errors import pluralise
from farfield.query.detection import on_shared_sets, sourced_metrics
from farfield.query.view import View
from farfield.steps.comparison import Advice, Recommend, Selection
from farfield.steps.heads import LINEAR_PROBE, Head
from farfield.steps.metrics import IdOnly, Metrics
from farfield.steps.strays import FindStrays

_UNMEASURED = "The study has no OOD set, so the detection rate was not measured."
_EVIDENCE = {
    FEW_SHOT: "few_shot learns from your known outliers. In farfield's own studies it lost little on others.",
    FUSED: "Of the rules that need no OOD data, fused did best in farfield's own studies, mostly on far OOD.",
    "md": "In farfield's own studies beta 1 beat beta 0, and `fuse: true` on a model did better on far OOD.",
}
_SPREAD = "FPRs there ran from under 0.1 to over 0.7, so add OOD sets to know yours."


@dataclass(frozen=True)
class Recommendation:
    """The backbone, detector and beta to use. `str()` gives it as a sentence.

    Attributes
    ----------
    model, detector
        Their names in the study.
    beta
        None for a detector that has no beta.
    metric
        The convention of FPR that `fpr` follows.
    fpr, interval
        The FPR to expect of choosing in this way, and its 95% bootstrap interval. Each OOD set counts with
        the detector that the other sets choose. Both are None if the study has no OOD set.
    basis
        How it was chosen, and how far the figure can be trusted.
    own_fpr
        This detector's mean FPR on the OOD sets, as the tables give it.
    """

    model: str
    detector: str
    beta: float | None
    metric: str
    fpr: float | None
    interval: tuple[float, float] | None
    basis: str
    own_fpr: float | None = None

    @property
    def choice(self) -> str:
        """Name the choice, as in `md at beta 1 on resnet50`."""
        return describe_choice(self.model, self.detector, self.beta)

    @property
    def figures(self) -> str | None:
        """Give the detector's own FPR, and then the one to expect if that differs."""
        if self.fpr is None or self.interval is None:
            return None
        own = f"{self.metric} {self.own_fpr:.3f}"
        spread = "(95% interval {:.3f} to {:.3f})".format(*self.interval)
        if own == f"{self.metric} {self.fpr:.3f}":
            return f"{own} {spread}"
        return f"{own}. The rule that chose it, tried on unseen sets, gives {self.fpr:.3f} {spread}"

    def __str__(self) -> str:
        return (
            f"{self.choice}: {self.figures}. {self.basis}" if self.figures else f"{self.choice}. {self.basis}"
        )


def describe_choice(model: str, detector: str, beta: float | None) -> str:
    return f"{detector}{'' if beta is None else f' at beta {beta:g}'} on {model}"


def has_recommendation(view: View) -> bool:
    """Check whether the step that recommends has finished."""
    return bool(view.find(Recommend if view.entry(Recommend) else Selection))


def recommendation(view: View) -> Recommendation:
    """Load a run's recommendation, and put its basis into words."""
    advised = _among_whole_fits(view)
    if not (substitute := _without_strays(view, advised)):
        return advised
    means = _mean_fprs(view, advised.model)
    figure = f" ({advised.metric} {means[substitute]:.3f})" if substitute in means else ""
    deploy = f"Train has stray rows, so deploy a detector that is not fitted on them: {substitute}{figure}."
    return dataclasses.replace(advised, basis=f"{advised.basis} {deploy}")


def deployed_choice(view: View) -> tuple[str, str, float | None]:
    """Return the recommended model, detector and beta, or their substitute if that was fitted on strays."""
    advised = _among_whole_fits(view)
    if substitute := _without_strays(view, advised):
        return advised.model, substitute, None
    return advised.model, advised.detector, advised.beta


def fitted_strays(view: View, model: str, detector: str) -> int:
    """Count the stray train rows that a detector was fitted on."""
    strays, kind = view.find(FindStrays, model, TRAIN), view.summary.kinds.get(detector, "")
    if not strays or detector in (view.summary.trimmed or ()) or kind == FEW_SHOT:
        return 0
    if kind in RIVALS and not RIVALS[kind].needs.train and view.load(Head, model).source != LINEAR_PROBE:
        return 0
    return strays.count


def _without_strays(view: View, advised: Recommendation) -> str | None:
    """Name the same detector without the strays, or else the best that has none. None if it needs none."""
    origins, model = view.summary.trimmed or {}, advised.model
    trimmed = [name for name in origins if view.has_detector(model, name)]
    if not trimmed or not fitted_strays(view, model, advised.detector):
        return None
    same = (name for name in trimmed if origins[name] == (advised.detector, advised.beta))
    best = (name for name in _mean_fprs(view, model) if not fitted_strays(view, model, name))
    return next(itertools.chain(same, best, trimmed))


def _mean_fprs(view: View, model: str) -> dict[str, float]:
    """Average the FPR of a model's detectors that have no beta, the lowest first."""
    metrics = on_shared_sets(sourced_metrics(view))
    own = metrics[(metrics["model"] == model) & metrics["beta"].isna()]
    means = own.groupby("detector", sort=False)[view.summary.metric].mean().sort_values(kind="stable")
    return dict(zip(means.index, means, strict=True))


def _among_whole_fits(view: View) -> Recommendation:
    if not view.entry(Recommend) and (advice := view.load(Selection).recommendation):
        return _by_lowest_mean(view, advice)
    recommended = view.load(Recommend)
    if (advice := recommended.chosen) is None:
        return _without_ood_sets(view, set(recommended.most_accurate or ()))
    sets = len(advice["sources"])
    if sets > 1:
        basis = (
            f"That is what to expect on a new OOD set: each of the {sets} was left out of the choice in "
            f"turn. On the sets that chose it, its mean is {advice['in_sample']:.3f}."
        )
    else:
        basis = "The figure is optimistic, since the only OOD set both chose it and measured it."
    if _named(view, advice)[1] == FEW_SHOT:
        basis += (
            " It has learnt from your known outliers, and no other detector is clearly better on these sets."
        )
    elif other := recommended.unproven:
        basis += (
            f" {describe_choice(*_named(view, other))} has {other['in_sample']:.3f}, but the evidence "
            "does not tell the two apart."
        )
    return _measured(view, advice, basis)


def _without_ood_sets(view: View, most_accurate: set[str]) -> Recommendation:
    """Recommend the most accurate backbone, with `few_shot` or `fused` if it has one, or else `md`."""
    models = IdOnly.entries(view.catalog)
    model = next(str(entry.model) for entry in models if entry.key in most_accurate)
    detector = next((name for name in (FEW_SHOT, FUSED) if view.has_detector(model, name)), "md")
    distinct = len({entry.key for entry in models})
    why = "No backbone is more accurate on val. " if len(most_accurate) < distinct else ""
    basis = f"{why}{_UNMEASURED} {_EVIDENCE[detector]} {_SPREAD}"
    return Recommendation(
        model, detector, 1.0 if detector == "md" else None, view.summary.metric, None, None, basis
    )


def _by_lowest_mean(view: View, advice: Advice) -> Recommendation:
    """Read the recommendation of a run of release 0.1.0, which `selection` stored."""
    if not (sets := len(advice["sources"])):
        several = len({entry.key for entry in IdOnly.entries(view.catalog)}) > 1
        basis = f"It is the most accurate backbone. {_UNMEASURED}" if several else _UNMEASURED
        return Recommendation(*_named(view, advice), view.summary.metric, None, None, basis)
    basis = (
        f"It has the lowest mean over {pluralise(sets, 'OOD set')}, {advice['in_sample']:.3f}, but they also "
        "chose it. The quoted figure is what choosing this way gave on each set when it was left out."
        if sets > 1
        else "It is the best on the only OOD set, which also chose it, so the figure is optimistic."
    )
    return _measured(view, advice, basis)


def _measured(view: View, advice: Advice, basis: str) -> Recommendation:
    """Build a recommendation whose FPR was measured on OOD sets."""
    low, high = advice["interval"]
    return Recommendation(
        *_named(view, advice), view.summary.metric, advice["fpr"], (low, high), basis, advice["in_sample"]
    )


def _named(view: View, advice: Advice) -> tuple[str, str, float | None]:
    """Look up the model, the detector and the beta that a stored recommendation refers to."""
    model = next(entry.model for entry in IdOnly.entries(view.catalog) if entry.key == advice["model"])
    rivals = (entry.part for entry in Metrics.entries(view.catalog) if entry.key in advice["sources"])
    return str(model), advice["detector"] or str(next(rivals)), advice["beta"]
