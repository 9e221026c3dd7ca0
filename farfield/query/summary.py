"""The summary that a run prints: FPR by model and selector, the rivals, what to beware of, and the advice."""

from dataclasses import dataclass

import pandas as pd

from farfield._utils.names import FPR_MEANINGS, SELECTORS
from farfield.errors import pluralise
from farfield.query.cautions import cautions
from farfield.query.formats import as_markdown, markdown_text
from farfield.query.results import Results
from farfield.steps.comparison import Selection

HEADINGS = {"standard": "beta 0", "plus_plus": "beta 1", "oracle": "oracle (bound)"}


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
    chosen, index, rows = results.beta_predictions(), ["dataset"] * by_dataset + ["model", "detector"], []
    gains = (chosen if by_dataset else results.gains()).set_index([*index, "selector"])["gain_low"].to_dict()
    for names, of_row in chosen.groupby(index, sort=False):
        row = dict(zip(index, names, strict=True))
        for selector, part in of_row.groupby("selector", sort=False):
            text = f"{part[results.metric].mean():.3f}"
            if gains[*names, selector] > 0 and selector != "oracle":
                text += "*"
            if selector not in ("standard", "plus_plus"):
                median = part["beta"].median()
                text += f" ({'~' if part['beta'].nunique() > 1 else ''}{median:g})"
            row[HEADINGS.get(str(selector), str(selector))] = text
        rows.append(row)
    present = [HEADINGS.get(name, name) for name in SELECTORS if name in set(chosen["selector"])]
    table = pd.DataFrame(rows, columns=[*index, *present]).fillna("")
    return table.sort_values("dataset", kind="stable", ignore_index=True) if by_dataset else table


def summary_sections(results: Results) -> list[Section]:
    metrics, metric, sections = results.metrics(), results.metric, []
    if len(table := selector_table(results)):
        legend = (
            "In brackets: the beta, or with ~ its median over the sets. * beats beta 1 by more than "
            "sampling noise.",
            "The oracle sees the target set, so it is an optimistic bound and not a method.",
        )
        sets = pluralise(metrics["dataset"].nunique(), "OOD set")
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
    studies_safety = results._view.summary.training or results._view.summary.datasets_with_role(
        "shifted", "probe_test"
    )
    if studies_safety and len(safety := safety_table(results)):
        sections.append(Section("Safety: mean and deviation over seeds", safety))
    if notes := tuple(cautions(results)):
        sections.append(Section("Notes", lines=notes))
    if results._view.find(Selection):
        sections.append(Section("Recommendation", lines=(str(results.recommendation()),)))
    return sections


def safety_table(results: Results) -> pd.DataFrame:
    """The safety summary as text, measures against configurations. The longer list gives the rows."""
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
