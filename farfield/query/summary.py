"""The summary of a run: its tables, what to use, what to beware of, and the next command."""

import shlex
from dataclasses import dataclass

import pandas as pd

from farfield._utils.names import FPR_MEANINGS, FUSED, SELECTORS, VAL
from farfield.detectors.recommendation import shared_sets
from farfield.detectors.selectors import best_rows
from farfield.errors import pluralise
from farfield.query.cautions import cautions
from farfield.query.detection import on_shared_sets
from farfield.query.formats import as_markdown, markdown_text
from farfield.query.recommendation import has_recommendation
from farfield.query.results import Results

HEADINGS = {"standard": "beta 0", "plus_plus": "beta 1", "oracle": "oracle (bound)"}
_SELECTOR_LEGEND = (
    "In brackets: the beta, or with ~ its median over the sets. * beats beta 1 by more than sampling noise.",
    "The oracle sees the target set, so it is an optimistic bound and not a method.",
)


@dataclass(frozen=True)
class Section:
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
    """The paper's Table 1: FPR for each selector, and in brackets its beta, or the median over the sets."""
    chosen, index, rows = results.beta_predictions(), ["dataset"] * by_dataset + ["model", "detector"], []
    all_sets = chosen.groupby("model")["dataset"].nunique().to_dict()
    chosen = chosen if by_dataset else on_shared_sets(chosen)
    gains = (chosen if by_dataset else results.gains()).set_index([*index, "selector"])["gain_low"].to_dict()
    for names, of_row in chosen.groupby(index, sort=False):
        row = dict(zip(index, names, strict=True))
        for selector, part in of_row.groupby("selector", sort=False):
            text = f"{part[results.metric].mean():.3f}"
            same_sets = by_dataset or len(part) == all_sets[row["model"]]  # as the gain's interval is over
            if gains[*names, selector] > 0 and selector != "oracle" and same_sets:
                text += "*"
            if selector not in ("standard", "plus_plus"):
                median = part["beta"].median()
                text += f" ({'~' if part['beta'].nunique() > 1 else ''}{median:g})"
            row[HEADINGS.get(str(selector), str(selector))] = text
        rows.append(row)
    present = [HEADINGS.get(name, name) for name in SELECTORS if name in set(chosen["selector"])]
    table = pd.DataFrame(rows, columns=[*index, *present]).fillna("")
    return table.sort_values("dataset", kind="stable", ignore_index=True) if by_dataset else table


def headline_table(results: Results) -> pd.DataFrame:
    """For each model, the mean FPR of the detectors that most readers ask about."""
    metrics, metric = on_shared_sets(results.metrics()), results.metric
    md, rivals = metrics[metrics["detector"] == "md"], metrics[metrics["beta"].isna()]
    columns = {
        "md, beta 0": md[md["beta"] == 0],
        "md, beta 1": md[md["beta"] == 1],
        "rmd, beta 1": metrics[(metrics["detector"] == "rmd") & (metrics["beta"] == 1)],
        FUSED: rivals[rivals["detector"] == FUSED],
        "md, oracle (bound)": best_rows(md, ["model", "dataset"], metric),
    }
    means = {name: rows.groupby("model")[metric].mean() for name, rows in columns.items() if len(rows)}
    table = pd.DataFrame(means).map("{:.3f}".format, na_action="ignore")
    others = (
        rivals[rivals["detector"] != FUSED]
        .groupby(["model", "detector"], as_index=False, sort=False)[[metric]]
        .mean()
    )
    for model, detector, fpr in others.sort_values(metric, kind="stable").drop_duplicates("model").to_numpy():
        table.loc[model, "best rival"] = f"{fpr:.3f} ({detector})"
    return table.reindex(pd.Index(metrics["model"].unique(), name="model")).fillna("").reset_index()


def summary_sections(results: Results, *, brief: bool = False) -> list[Section]:
    """The tables, and then the answer. A `brief` summary has one line for each model."""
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
    if not len(rivals := metrics[metrics["beta"].isna()]):
        return []
    means = rivals.pivot_table(metric, "model", "detector", sort=False).map(
        "{:.3f}".format, na_action="ignore"
    )
    return [Section(f"Other detectors, mean {metric}", means.reset_index())]


def _next_command(results: Results) -> str:
    study = results.definition
    if study and study.file and (results.outdated or len(results.unfinished())):
        return shlex.join(["farfield", "run", study.file])
    source = [study.file] if study and study.file else [results.view.store.location, "--study", results.study]
    if not has_recommendation(results.view):
        return shlex.join(["farfield", "results", *source, "--table", "unfinished"])
    return shlex.join(["farfield", "export", *source, "-o", "detector"])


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
