"""What a reader of a study's results should know before trusting them."""

from collections.abc import Iterator

from farfield._utils.names import VAL
from farfield.detectors.registry import DEFAULT_RIVALS
from farfield.errors import abbreviate, pluralise
from farfield.query.results import Results

_FAR_WORSE = 0.15


def cautions(results: Results) -> Iterator[str]:
    yield from results._view.outline["notes"]
    for find in (_omissions, _doubts, _absent_rivals):
        yield from find(results)


def _omissions(results: Results) -> Iterator[str]:
    if missing := list(results.unfinished()["model"].dropna().unique()):
        yield f"Not finished, so some or all of their results are missing here: {abbreviate(missing)}."
    for dataset, count in results.skipped()["dataset"].value_counts().items():
        yield f"{pluralise(count, 'undecodable image')} in {dataset} left out. The table `skipped` lists them."
    selection = results._view.find("selection")
    if selection and selection.record["no_regression"] and results._view.datasets("ood"):
        yield f"The regression was skipped: {selection.record['no_regression']}."


def _doubts(results: Results) -> Iterator[str]:
    ranking, targets, outline = results.ranking(), results.beta_targets(), results._view.outline
    if few := ranking.loc[ranking["few_rows"].astype(bool), "model"].tolist():
        shrunk = "Ledoit-Wolf shrinkage was applied, and " if outline["shrinkage"] == "auto" else ""
        yield f"Few train rows for their width (N - K < 4d): {abbreviate(few)}. {shrunk}lid_slope is unreliable."
    if len(outline["betas"]) > 2 and (edges := targets["on_edge"].sum()):
        yield f"Best betas on the edge of the grid: {edges} of {len(targets)}. A wider one might do better."
    for row in results.accuracy().itertuples():
        if row.dataset == VAL and row.accuracy < row.nearest_class_accuracy - _FAR_WORSE:
            yield (
                f"The head of {row.model} gets {row.accuracy:.0%} of val right, and the nearest class "
                f"{row.nearest_class_accuracy:.0%}. Check that its classes are the study's."
            )


def _absent_rivals(results: Results) -> Iterator[str]:
    view, absent = results._view, dict[tuple[str, str], list[str]]()
    for name in view.outline["detectors"]:
        for model in results.ranking()["model"] if name not in DEFAULT_RIVALS else ():
            if not view.entry("rival_score", model, VAL, name):
                reason = "it needs logits for the train classes, which `linear_probe: true` provides."
                absent.setdefault((name, reason), []).append(model)
            elif (fit := view.find("rival_fit", model, "train", name)) and "skipped" in fit.record:
                absent.setdefault((name, fit.record["skipped"]), []).append(model)
    for (name, reason), models in absent.items():
        yield f"{name} was left out for {abbreviate(models)}: {reason}"
