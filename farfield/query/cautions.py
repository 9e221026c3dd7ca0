"""What a reader of a study's results should know before trusting them."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from farfield._utils.names import FUSED, TRAIN, VAL
from farfield.detectors.recommendation import CANDIDATE, shared_sets
from farfield.detectors.registry import DEFAULT_RIVALS
from farfield.errors import NotComputedError, abbreviate, pluralise
from farfield.query.detection import on_shared_sets
from farfield.query.recommendation import has_recommendation
from farfield.query.results import Results
from farfield.steps.comparison import Selection
from farfield.steps.rivals import ScoreRival
from farfield.steps.safety import Accuracy

_FAR_WORSE = 0.15


def cautions(results: Results) -> Iterator[str]:
    yield from results.outdated
    yield from results.view.summary.notes
    for find in (_omissions, _unequal_sets, _doubts, _close_calls, _better_plugins, _large_k, _absent_rivals):
        yield from find(results)


def _omissions(results: Results) -> Iterator[str]:
    if missing := list(results.unfinished()["model"].dropna().unique()):
        yield f"Not finished, so some or all of their results are missing here: {abbreviate(missing)}."
    for dataset, count in results.skipped()["dataset"].value_counts().items():
        yield f"{pluralise(count, 'undecodable image')} in {dataset} left out. See the table `skipped`."
    selection = results.view.find(Selection)
    if selection and selection.no_regression and results.view.summary.datasets_with_role("ood"):
        yield f"The regression was skipped: {selection.no_regression}."


def _doubts(results: Results) -> Iterator[str]:
    ranking, targets, summary = results.ranking(), results.beta_targets(), results.view.summary
    if few := ranking.loc[ranking["few_rows"].astype(bool), "model"].tolist():
        shrunk = "Ledoit-Wolf shrinkage was applied. " if summary.shrinkage == "auto" else ""
        models = abbreviate(few)
        yield f"Few train rows for their width (N - K < 4d): {models}. {shrunk}More images would help."
    if len(summary.betas) > 2 and (edges := targets["on_edge"].sum()):
        yield f"Best betas on the edge of the grid: {edges} of {len(targets)}. A wider one might do better."
    for entry, val in results.view.each(Accuracy):
        by_nearest = val.nearest_class_accuracy or 0
        if entry.dataset == VAL and val.accuracy < by_nearest - _FAR_WORSE:
            yield (
                f"The head of {entry.model} gets {val.accuracy:.0%} of val right, and the nearest class "
                f"{by_nearest:.0%}. Check that its classes are the study's."
            )


def _unequal_sets(results: Results) -> Iterator[str]:
    metrics = results.metrics()
    shared = shared_sets(metrics)
    if not (partial := [name for name in metrics["dataset"].unique() if name not in shared]):
        return
    if shared:
        yield f"Not every model has {abbreviate(partial)}, so the means that compare models leave that out."
    else:
        yield "The models share no OOD set. Each mean is over other sets, so they cannot be compared."


def _close_calls(results: Results) -> Iterator[str]:
    """Without OOD sets the backbone is chosen by accuracy, which may differ by chance."""
    view = results.view
    on_val = {entry.model: item.accuracy for entry, item in view.each(Accuracy) if entry.dataset == VAL}
    if len(results.metrics()) or len(on_val) < 2 or not has_recommendation(view):
        return
    chosen = results.recommendation().model
    best = on_val.pop(chosen, 0)
    second = max(on_val, key=on_val.__getitem__)
    rows = view.index(chosen, VAL).rows
    lead, errors = round(rows * (best - on_val[second])), rows * (2 - best - on_val[second])
    if lead <= 2 * math.sqrt(errors):  # McNemar's test, with every error taken to be one model's alone
        yield (
            f"{chosen} leads {second} by {pluralise(lead, 'val image')} of {rows:,}, which may be "
            "chance. OOD "
            "sets would choose between them."
        )


def _better_plugins(results: Results) -> Iterator[str]:
    plugins = [name for name, kind in results.view.summary.detectors.items() if ":" in kind]
    metrics = on_shared_sets(results.metrics())
    if not (metrics["detector"].isin(plugins).any() and has_recommendation(results.view)):
        return
    advised = results.recommendation()
    means = (
        metrics.fillna({"beta": 1})
        .groupby(["model", "detector", "beta"], as_index=False)[[results.metric]]
        .mean()
    )
    of_advised = means.merge(
        pd.DataFrame(
            [(advised.model, advised.detector, 1 if advised.beta is None else advised.beta)],
            columns=CANDIDATE,
        )
    )
    model, name, _, fpr = means[means["detector"].isin(plugins)].sort_values(results.metric).iloc[0]
    if fpr < (advised_fpr := of_advised[results.metric].min()):
        yield (
            f"Your own {name} on {model} has a lower mean {results.metric} than the recommendation: "
            f"{fpr:.3f} "
            f"against {advised_fpr:.3f}. Only built-in detectors are recommended, since only they can "
            "be exported."
        )


def _large_k(results: Results) -> Iterator[str]:
    view, too_large = results.view, dict[str, list[str]]()
    for entry, scores in view.each(ScoreRival):
        if entry.dataset != VAL or view.summary.detectors.get(entry.part or "") != "knn":
            continue
        from farfield.detectors.rivals import make_rival

        k = make_rival("knn", scores.arguments, None).get_params()["k"]
        with contextlib.suppress(NotComputedError):  # a thinned run no longer has each row's class
            smallest = np.bincount(view.index(str(entry.model), TRAIN).class_codes()[0]).min()
            if k > smallest:
                note = (
                    f"{entry.part} has k = {k}, but the smallest train class has {pluralise(smallest, 'row')}"
                )
                too_large.setdefault(note, []).append(str(entry.model))
    for note, models in too_large.items():
        yield f"{note}, so its k-th neighbour is of another class ({abbreviate(models)}). Lower `k`."


def _absent_rivals(results: Results) -> Iterator[str]:
    view, absent = results.view, dict[tuple[str, str], list[str]]()
    for name, kind in view.summary.detectors.items():
        if name in DEFAULT_RIVALS or kind == FUSED:
            continue
        for model in results.ranking()["model"]:
            if not view.entry(ScoreRival, model, VAL, name):
                reason = "it needs logits for the train classes, which `linear_probe: true` provides."
                absent.setdefault((name, reason), []).append(model)
            elif (scores := view.find(ScoreRival, model, VAL, name)) and scores.skipped:
                absent.setdefault((name, scores.skipped), []).append(model)
    for (name, reason), models in absent.items():
        yield f"{name} was left out for {abbreviate(models)}: {reason}"
