"""What a reader of a study's results should know before trusting them."""

from collections.abc import Iterator

from farfield._utils.names import TRAIN, VAL
from farfield.detectors.registry import DEFAULT_RIVALS
from farfield.errors import abbreviate, pluralise
from farfield.query.results import Results
from farfield.steps.comparison import Selection
from farfield.steps.rivals import FitRival, ScoreRival
from farfield.steps.safety import Accuracy

_FAR_WORSE = 0.15


def cautions(results: Results) -> Iterator[str]:
    yield from results._view.summary.notes
    for find in (_omissions, _doubts, _absent_rivals):
        yield from find(results)


def _omissions(results: Results) -> Iterator[str]:
    if missing := list(results.unfinished()["model"].dropna().unique()):
        yield f"Not finished, so some or all of their results are missing here: {abbreviate(missing)}."
    for dataset, count in results.skipped()["dataset"].value_counts().items():
        yield f"{pluralise(count, 'undecodable image')} in {dataset} left out. See the table `skipped`."
    selection = results._view.find(Selection)
    if selection and selection.no_regression and results._view.summary.datasets_with_role("ood"):
        yield f"The regression was skipped: {selection.no_regression}."


def _doubts(results: Results) -> Iterator[str]:
    ranking, targets, summary = results.ranking(), results.beta_targets(), results._view.summary
    if few := ranking.loc[ranking["few_rows"].astype(bool), "model"].tolist():
        shrunk = "Ledoit-Wolf shrinkage was applied, and " if summary.shrinkage == "auto" else ""
        models = abbreviate(few)
        yield f"Few train rows for their width (N - K < 4d): {models}. {shrunk}lid_slope is unreliable."
    if len(summary.betas) > 2 and (edges := targets["on_edge"].sum()):
        yield f"Best betas on the edge of the grid: {edges} of {len(targets)}. A wider one might do better."
    for entry, val in results._view.each(Accuracy):
        by_nearest = val.nearest_class_accuracy or 0
        if entry.dataset == VAL and val.accuracy < by_nearest - _FAR_WORSE:
            yield (
                f"The head of {entry.model} gets {val.accuracy:.0%} of val right, and the nearest class "
                f"{by_nearest:.0%}. Check that its classes are the study's."
            )


def _absent_rivals(results: Results) -> Iterator[str]:
    view, absent = results._view, dict[tuple[str, str], list[str]]()
    for name in view.summary.detectors:
        for model in results.ranking()["model"] if name not in DEFAULT_RIVALS else ():
            if not view.entry(ScoreRival, model, VAL, name):
                reason = "it needs logits for the train classes, which `linear_probe: true` provides."
                absent.setdefault((name, reason), []).append(model)
            elif (fit := view.find(FitRival, model, TRAIN, name)) and fit.skipped:
                absent.setdefault((name, fit.skipped), []).append(model)
    for (name, reason), models in absent.items():
        yield f"{name} was left out for {abbreviate(models)}: {reason}"
