"""The summary of a run: its tables, the recommendation, warnings about the results, and the next command."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from farfield._utils.names import FEW_SHOT, FPR_MEANINGS, FUSED, SELECTORS, TRAIN, VAL
from farfield._utils.notes import MINOR, SERIOUS, by_urgency
from farfield.detectors.recommendation import CANDIDATE, shared_sets
from farfield.detectors.registry import DEFAULT_RIVALS
from farfield.detectors.selectors import best_rows
from farfield.errors import NotComputedError, abbreviate, pluralise
from farfield.query.detection import on_shared_sets
from farfield.query.formats import as_markdown, markdown_text
from farfield.query.recommendation import deployed_choice, has_recommendation
from farfield.query.results import Results
from farfield.steps.comparison import Selection
from farfield.steps.rivals import ScoreRival
from farfield.steps.safety import Accuracy

HEADINGS = {"standard": "beta 0", "plus_plus": "beta 1", "oracle": "oracle (bound)"}
_SELECTOR_LEGEND = (
    "In brackets: the beta, or with ~ its median over the sets. * beats beta 1 by more than sampling noise.",
    "The oracle sees the target set, so it is an optimistic bound and not a method.",
)

_MIN_VAL_ROWS = 150
_MAX_HEAD_DEFICIT = 0.15  # a head this much less accurate than the nearest class probably has other classes


@dataclass(frozen=True)
class Section:
    """One part of the summary, which the terminal and Prefect's UI each show in their own way."""

    title: str
    table: pd.DataFrame | None = None
    lines: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()

    def markdown(self) -> str:
        table = [] if self.table is None else [as_markdown(self.table)]
        return "\n\n".join(
            [f"**{markdown_text(self.title)}**", *table, *map(markdown_text, self.lines + self.commands)]
        )


def selector_table(results: Results, *, by_dataset: bool = False) -> pd.DataFrame:
    """Lay out the paper's Table 1: each selector's FPR, and in brackets its beta or median beta."""
    chosen, rows = results.beta_predictions(), []
    index = ["dataset", "model", "detector"] if by_dataset else ["model", "detector"]
    all_sets = chosen.groupby("model")["dataset"].nunique().to_dict()
    chosen = chosen if by_dataset else on_shared_sets(chosen)
    gains = (chosen if by_dataset else results.gains()).set_index([*index, "selector"])["gain_low"].to_dict()
    for names, of_row in chosen.groupby(index, sort=False):
        row = dict(zip(index, names, strict=True))
        for selector, part in of_row.groupby("selector", sort=False):
            text = f"{part[results.metric].mean():.3f}"
            # The gain's interval is over all the model's sets, so it applies only to a mean over those.
            same_sets = by_dataset or len(part) == all_sets[row["model"]]
            if gains[*names, selector] > 0 and selector != "oracle" and same_sets:
                text += "*"
            if selector not in ("standard", "plus_plus"):
                median = part["beta"].median()
                text += f" ({'~' if part['beta'].nunique() > 1 else ''}{median:g})"
            row[HEADINGS.get(str(selector), str(selector))] = text
        rows.append(row)
    present = [HEADINGS.get(name, name) for name in SELECTORS if name in set(chosen["selector"])]
    return pd.DataFrame(rows, columns=[*index, *present]).fillna("")


def dataset_table(results: Results) -> pd.DataFrame:
    """Lay out every detector's FPR on each OOD set, with the recommended one's again in a last column."""
    metrics, index = results.metrics(), ["dataset", "model", "detector"]
    metrics["figure"] = metrics[results.metric].map("{:.3f}".format)
    table = selector_table(results, by_dataset=True)
    if len(others := metrics[metrics["beta"].isna()]):
        table = pd.concat([table, others[[*index, "figure"]].rename(columns={"figure": "no beta"})])
    if len(table) and has_recommendation(results.view):
        model, detector, beta = deployed_choice(results.view)
        rows = metrics[(metrics["model"] == model) & (metrics["detector"] == detector)]
        if beta is not None:
            rows = rows[rows["beta"] == beta].assign(figure=lambda rows: rows["figure"] + f" ({beta:g})")
        table = table.merge(rows[index].assign(recommended=rows["figure"]), how="left")
    table = table.sort_values("model", key=lambda names: names.map(results.models.index), kind="stable")
    return table.sort_values("dataset", kind="stable", ignore_index=True).fillna("")


def headline_table(results: Results) -> pd.DataFrame:
    """Lay out each model's mean FPR for Mahalanobis, the fused detector and the best rival."""
    metrics, metric = on_shared_sets(results.metrics()), results.metric
    md, rivals = metrics[metrics["detector"] == "md"], metrics[metrics["beta"].isna()]
    columns = {
        "md, beta 0": md[md["beta"] == 0],
        "md, beta 1": md[md["beta"] == 1],
        "rmd, beta 1": metrics[(metrics["detector"] == "rmd") & (metrics["beta"] == 1)],
        FUSED: rivals[rivals["detector"] == FUSED],
        FEW_SHOT: rivals[rivals["detector"] == FEW_SHOT],
        "md, oracle (bound)": best_rows(md, ["model", "dataset"], metric),
    }
    means = {name: rows.groupby("model")[metric].mean() for name, rows in columns.items() if len(rows)}
    table = pd.DataFrame(means).map("{:.3f}".format, na_action="ignore")
    others = (
        rivals[~rivals["detector"].isin([FUSED, FEW_SHOT, *(results.view.summary.trimmed or ())])]
        .groupby(["model", "detector"], as_index=False, sort=False)[[metric]]
        .mean()
    )
    for model, detector, fpr in others.sort_values(metric, kind="stable").drop_duplicates("model").to_numpy():
        table.loc[model, "best rival"] = f"{fpr:.3f} ({detector})"
    return table.reindex(pd.Index(metrics["model"].unique(), name="model")).fillna("").reset_index()


def summary_sections(results: Results, *, brief: bool = False) -> list[Section]:
    """Build the summary's sections in order. A `brief` one has one table row for each model."""
    metrics, sections = on_shared_sets(results.metrics()), []
    if len(metrics):
        sets = (
            pluralise(metrics["dataset"].nunique(), "OOD set")
            if shared_sets(metrics)
            else "each model's own OOD sets"
        )
        title = f"Mean {results.metric} over {sets}: {FPR_MEANINGS[results.metric]}. Lower is better."
        if brief or not len(selectors := selector_table(results)):
            sections.append(Section(title, headline_table(results)))
        else:
            sections += [
                Section(title, selectors, _SELECTOR_LEGEND),
                *_rival_sections(metrics, results.metric),
            ]
    elif len(accuracy := results.accuracy().query(f"dataset == '{VAL}'")):
        sections.append(Section("Accuracy on val", accuracy[["model", "accuracy", "source"]]))
    summary = results.view.summary
    studies_safety = summary.training or summary.datasets_with_role("shifted", "probe_test")
    if studies_safety and len(safety := safety_table(results)):
        sections.append(Section("Safety: mean and deviation over seeds", safety))
    if has_recommendation(results.view):
        sections.append(Section("Recommendation", lines=(str(results.recommendation()),)))
    if notes := tuple(cautions(results)):
        sections.append(Section("Beware", lines=notes))
    return [*sections, Section("Next", commands=(_next_command(results),))]


def _rival_sections(metrics: pd.DataFrame, metric: str) -> list[Section]:
    """Build the section on the detectors that have no beta, if the study has any."""
    if not len(rivals := metrics[metrics["beta"].isna()]):
        return []
    means = rivals.pivot_table(metric, "model", "detector", sort=False).map(
        "{:.3f}".format, na_action="ignore"
    )
    return [Section(f"Other detectors, mean {metric}", means.reset_index())]


def _next_command(results: Results) -> str:
    """Suggest a command: to run again, to list what is unfinished, or to export."""
    study = results.definition
    if study and study.file and (results.outdated or len(results.unfinished())):
        return shlex.join(["farfield", "run", study.file])
    source = [study.file] if study and study.file else [results.view.store.location, "--study", results.study]
    if not has_recommendation(results.view):
        return shlex.join(["farfield", "results", *source, "--table", "unfinished"])
    return shlex.join(["farfield", "export", *source, "-o", "detector"])


def safety_table(results: Results) -> pd.DataFrame:
    """Lay out the safety summary as text, measures against configurations, with the longer as rows."""
    table = results.safety_summary()
    text = [
        f"{mean:.3f} ± {deviation:.3f}" if seeds > 1 else f"{mean:.3f}"
        for mean, deviation, seeds in table[["mean", "deviation", "seeds"]].to_numpy()
    ]
    wide = table.assign(text=text).pivot(index="measure", columns="configuration", values="text")
    ordered = wide.reindex(
        index=pd.Index(table["measure"]).unique(), columns=pd.Index(table["configuration"]).unique()
    )
    return (
        (ordered if ordered.shape[0] >= ordered.shape[1] else ordered.T)
        .fillna("")
        .rename_axis(columns=None)
        .reset_index()
    )


def cautions(results: Results) -> list[str]:
    """List the warnings that a reader should see before trusting a run's results, the most urgent first."""
    notes = [*(SERIOUS + note for note in results.outdated), *results.view.summary.notes]
    for find in (
        _omissions,
        _unequal_sets,
        _weak_estimates,
        _small_val,
        _close_calls,
        _better_plugins,
        _large_k,
        _absent_rivals,
    ):
        notes += find(results)
    return by_urgency(notes)


def _omissions(results: Results) -> Iterator[str]:
    """Warn of unfinished models, skipped images and a skipped regression."""
    if missing := list(results.unfinished()["model"].dropna().unique()):
        yield f"{SERIOUS}Not finished, so some or all of their results are missing: {abbreviate(missing)}."
    for dataset, paths in results.skipped().groupby("dataset", sort=False)["path"]:
        count, names = pluralise(len(paths), "undecodable image"), abbreviate(list(paths))
        yield f"{count} in {dataset} left out: {names}. `farfield results --table skipped` says why."
    selection = results.view.find(Selection)
    if selection and selection.no_regression and results.view.summary.datasets_with_role("ood"):
        yield f"{MINOR}The regression was skipped: {selection.no_regression}."


def _weak_estimates(results: Results) -> Iterator[str]:
    """Warn of too few train rows, best betas on the grid's edge, and a suspiciously poor head."""
    ranking, targets, summary = results.ranking(), results.beta_targets(), results.view.summary
    if few := ranking.loc[ranking["few_rows"].astype(bool), "model"].tolist():
        rank, remedy = MINOR, "Shrinkage makes up for that, but more images would help."
        if summary.shrinkage in ("none", 0):
            rank, remedy = "", "Set `shrinkage: auto`, or add images."
        yield (
            f"{rank}Few train rows for {abbreviate(few)}: under four for each dimension of the embedding, so "
            f"the covariance is noisy. {remedy}"
        )
    if len(summary.betas) > 2 and (edges := targets["on_edge"].sum()):
        yield f"{MINOR}Best betas on the edge of the grid: {edges} of {len(targets)}. Try a wider one."
    for entry, val in results.view.each(Accuracy):
        by_nearest = val.nearest_class_accuracy or 0
        if entry.dataset == VAL and val.accuracy < by_nearest - _MAX_HEAD_DEFICIT:
            yield (
                f"{SERIOUS}The head of {entry.model} gets {val.accuracy:.0%} of val right, and the nearest "
                f"class {by_nearest:.0%}. Check that its classes are the study's."
            )


def _small_val(results: Results) -> Iterator[str]:
    """Warn if so few images of val set each threshold that the FPRs are mostly chance."""
    models = results.metrics()["model"].unique()
    rows = min((results.view.index(model, VAL).rows for model in models), default=_MIN_VAL_ROWS)
    if rows < _MIN_VAL_ROWS:
        yield (
            f"val has only {pluralise(rows, 'row')}, so its few lowest scores set each threshold, and one "
            "odd image can move an FPR a long way. Compare by AUROC too, or add images to val."
        )


def _unequal_sets(results: Results) -> Iterator[str]:
    """Warn if the models were not all measured on the same OOD sets."""
    metrics = results.metrics()
    shared = shared_sets(metrics)
    if not (partial := [name for name in metrics["dataset"].unique() if name not in shared]):
        return
    if shared:
        yield f"Not every model has {abbreviate(partial)}, so the means that compare models leave that out."
    else:
        yield f"{SERIOUS}The models share no OOD set. So their means cannot be compared."


def _close_calls(results: Results) -> Iterator[str]:
    """Warn if the backbone was chosen by accuracy alone, and its lead may be chance."""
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
    """Warn if a user's own detector beats the recommendation, which is always a built-in one."""
    plugins = [name for name, kind in results.view.summary.detectors.items() if ":" in kind]
    metrics = on_shared_sets(results.metrics())
    if not (metrics["detector"].isin(plugins).any() and has_recommendation(results.view)):
        return
    recommended = results.recommendation()
    means = (
        metrics.fillna({"beta": 1})
        .groupby(["model", "detector", "beta"], as_index=False)[[results.metric]]
        .mean()
    )
    of_recommended = means.merge(
        pd.DataFrame(
            [(recommended.model, recommended.detector, 1 if recommended.beta is None else recommended.beta)],
            columns=CANDIDATE,
        )
    )
    model, name, _, fpr = means[means["detector"].isin(plugins)].sort_values(results.metric).iloc[0]
    if fpr < (recommended_fpr := of_recommended[results.metric].min()):
        yield (
            f"Your own {name} on {model} has a lower mean {results.metric} than the recommendation: "
            f"{fpr:.3f} "
            f"against {recommended_fpr:.3f}. Only built-in detectors are recommended, since only they can "
            "be exported."
        )


def _large_k(results: Results) -> Iterator[str]:
    """Warn if a k-NN detector's k exceeds the size of the smallest train class."""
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
    """Say why a detector that the study asked for has no scores for some models."""
    view, absent = results.view, dict[tuple[str, str], list[str]]()
    for name, kind in view.summary.detectors.items():
        if name in DEFAULT_RIVALS or kind in (FUSED, FEW_SHOT):
            continue
        for model in results.ranking()["model"]:
            if not view.entry(ScoreRival, model, VAL, name):
                reason = "it needs logits for the train classes, which `linear_probe: true` provides."
                absent.setdefault((name, reason), []).append(model)
            elif (scores := view.find(ScoreRival, model, VAL, name)) and scores.skipped:
                absent.setdefault((name, scores.skipped), []).append(model)
    for (name, reason), models in absent.items():
        yield f"{name} was left out for {abbreviate(models)}: {reason}"
