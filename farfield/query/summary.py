"""The summary that a run prints: FPR by model and selector, the rivals, what to beware of, and the advice."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from farfield.errors import counted, some
from farfield.names import FPR_MEANINGS, LOGIT_DETECTORS, SELECTORS, VAL
from farfield.query.formats import as_markdown, markdown_text
from farfield.query.results import Results

HEADINGS = {"standard": "beta 0", "plus_plus": "beta 1", "oracle": "oracle (bound)"}
_FAR_WORSE = 0.15


@dataclass(frozen=True)
class Section:
    title: str
    table: pd.DataFrame | None = None
    lines: tuple[str, ...] = ()

    def markdown(self) -> str:
        table = [] if self.table is None else [as_markdown(self.table)]
        return "\n\n".join([f"**{markdown_text(self.title)}**", *table, *map(markdown_text, self.lines)])


def selector_table(results: Results, *, by_dataset: bool = False) -> pd.DataFrame:
    """The paper's Table 1: FPR for each selector, and in brackets its beta, or the median over the sets."""
    chosen, rows = results.beta_predictions(), []
    index = ["dataset"] * by_dataset + ["model", "detector"]
    clear = results.gains() if not by_dataset else chosen
    clear = set(clear.loc[clear["gain_low"] > 0, [*index, "selector"]].itertuples(index=False, name=None))
    for names, own in chosen.groupby(index, sort=False):
        row = dict(zip(index, names, strict=True))
        for selector, part in own.groupby("selector", sort=False):
            text = f"{part[results.metric].mean():.3f}{'*' * ((*names, selector) in clear and selector != 'oracle')}"
            beta = (
                f"{'~' * (part['beta'].nunique() > 1)}{part['beta'].quantile(0.5, interpolation='lower'):g}"
            )
            row[HEADINGS.get(selector, selector)] = (
                text if selector in ("standard", "plus_plus") else f"{text} ({beta})"
            )
        rows.append(row)
    present = [HEADINGS.get(name, name) for name in SELECTORS if name in set(chosen["selector"])]
    table = pd.DataFrame(rows, columns=[*index, *present]).fillna("")
    return table.sort_values("dataset", kind="stable", ignore_index=True) if by_dataset else table


def summary_sections(results: Results) -> list[Section]:
    metrics, metric, sections = results.metrics(), results.metric, []
    if len(table := selector_table(results)):
        legend = (
            "In brackets: the beta, or with ~ its median over the sets. * beats beta 1 by more than sampling noise.",
            "The oracle sees the target set, so it is an optimistic bound and not a method.",
        )
        sets = counted(metrics["dataset"].nunique(), "OOD set")
        sections.append(
            Section(f"Mean {metric} over {sets}: {FPR_MEANINGS[metric]}. Lower is better.", table, legend)
        )
    elif len(metrics):  # no model is complete, so nothing was selected
        fixed = (
            metrics[metrics["beta"].isin([0, 1])]
            .groupby(["model", "dataset", "detector", "beta"], sort=False)[metric]
            .mean()
        )
        sections.append(
            Section(f"{metric}: {FPR_MEANINGS[metric]}.", fixed.unstack().add_prefix("beta ").reset_index())
        )
    if len(rivals := metrics[metrics["beta"].isna()]):
        means = rivals.pivot_table(metric, "model", "detector", sort=False).map(
            "{:.3f}".format, na_action="ignore"
        )
        sections.append(Section(f"Rival detectors, mean {metric}", means.reset_index()))
    ranking = results.ranking()
    if len(ranking) and (len(ranking) > 1 or not len(metrics)):
        shown = ranking[["model", "lid_slope", "accuracy", "id_only_beta"]]
        sections.append(
            Section("Backbones by lid_slope, which needs no OOD data. Nearer zero is better.", shown)
        )
    if results._view.outline["training"] or results._view.datasets("shifted", "probe_test"):
        sections += [
            Section("Safety: mean and deviation over seeds", table)
            for table in [safety_table(results)]
            if len(table)
        ]
    if notes := tuple(cautions(results, ranking)):
        sections.append(Section("Notes", lines=notes))
    if results._view.find("selection"):
        sections.append(Section("Recommendation", lines=(str(results.recommendation()),)))
    return sections


def safety_table(results: Results) -> pd.DataFrame:
    """Measures down, and configurations across."""
    table = results.safety_summary()
    text = [
        f"{row.mean:.3f}" + (f" ± {row.deviation:.3f}" if row.seeds > 1 else "") for row in table.itertuples()
    ]
    wide = table.assign(text=text).pivot(index="measure", columns="configuration", values="text")
    ordered = wide.reindex(index=table["measure"].unique(), columns=table["configuration"].unique())
    return ordered.fillna("").rename_axis(index="measure", columns=None).reset_index()


def cautions(results: Results, ranking: pd.DataFrame) -> Iterator[str]:
    view = results._view
    yield from view.outline["notes"]
    if missing := list(results.unfinished()["model"].dropna().unique()):
        yield f"Not finished, so some or all of their results are missing here: {some(missing)}."
    if (selection := view.find("selection")) and selection.record["no_regression"] and view.datasets("ood"):
        yield f"The regression was skipped: {selection.record['no_regression']}."
    if few := ranking.loc[ranking["few_rows"].astype(bool), "model"].tolist():
        shrunk = "Ledoit-Wolf shrinkage was applied, and " if view.outline["shrinkage"] == "auto" else ""
        yield f"Few train rows for their width (N - K < 4d): {some(few)}. {shrunk}lid_slope is unreliable."
    if (
        len(targets := results.beta_targets())
        and len(view.outline["betas"]) > 2
        and (edges := targets["on_edge"].sum())
    ):
        yield f"{edges} of {len(targets)} best betas lie on the edge of the grid, so a wider one might do better."
    for entry in view.catalog.entries:
        if entry.step == "accuracy" and entry.dataset == VAL and (found := view.find(*entry.slot)):
            if found.record["accuracy"] < found.record["nearest_class_accuracy"] - _FAR_WORSE:
                yield (
                    f"The head of {entry.model} gets {found.record['accuracy']:.0%} of val right, and the nearest class "
                    f"{found.record['nearest_class_accuracy']:.0%}. Check that its classes are the study's."
                )
        elif entry.step == "rival_fit" and (found := view.find(*entry.slot)) and "skipped" in found.record:
            yield f"{entry.part} was left out for {entry.model}: {found.record['skipped']}"
        elif (
            entry.step == "index"
            and entry.model is None
            and (found := view.find(*entry.slot))
            and found.record["skipped"]
        ):
            yield f"{counted(found.record['skipped'], 'undecodable image')} in {entry.dataset} left out. See --table skipped."
    for name in view.outline["detectors"].keys() - set(LOGIT_DETECTORS):
        scored = {
            entry.model
            for entry in view.catalog.entries
            if entry.step == "rival_score" and entry.part == name
        }
        if without := [model for model in ranking["model"] if model not in scored]:
            yield f"{name} needs logits for the train classes, which {some(without)} lack. `linear_probe: true` gives some."
