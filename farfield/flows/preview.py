"""`farfield.plan`: what a run would compute, and why."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.html import html_view
from farfield.errors import abbreviate, pluralise
from farfield.flows.causes import Planned, explain_plan
from farfield.flows.plan import make_plan
from farfield.flows.takeover import scan_own_inputs
from farfield.study import StudyLike, load_study

HEADER = ("model", "step", "data sets", "why")


@dataclass(frozen=True, repr=False)
class StudyPlan:
    """The `steps` that a run would compute, each with its root cause, and the `notes` that it would give."""

    study: str
    steps: Sequence[Planned]
    notes: Sequence[str]

    def __repr__(self) -> str:
        return f"The study {self.study} has {pluralise(len(self.steps), 'step')} to compute."

    def _repr_html_(self) -> str:
        import pandas as pd

        tables = {"To compute": pd.DataFrame(plan_rows(self.steps), columns=list(HEADER))}
        ask = ["farfield.run(study)" if self.steps else "farfield.open_store(study)"]
        return html_view(repr(self), self.notes, tables, ask)


def plan(study: StudyLike, *, models: Sequence[str] = ()) -> StudyPlan:
    """Say what `farfield.run` would compute, and why. It computes nothing."""
    with tempfile.TemporaryDirectory(prefix="farfield-") as spool:
        inputs, _ = scan_own_inputs(load_study(study, Path(spool)))
    planned = make_plan(inputs, [models] if isinstance(models, str) else models)
    faults = [f"The model {name}: {fault}" for name, fault in inputs.faults.items()]
    return StudyPlan(
        inputs.study.name, explain_plan(inputs, planned), [*faults, *inputs.notes, *planned.graph.notes]
    )


def plan_rows(steps: Sequence[Planned]) -> list[tuple[str, str, str, str]]:
    """The plan as a table under `HEADER`, with one row for the data sets that share a step and its cause."""
    merged: dict[tuple[str, str, str], list[str]] = {}
    for line in steps:
        parts = (
            pluralise(len(line.parts), "beta")
            if line.per_beta and len(line.parts) > 4
            else abbreviate(line.parts)
        )
        step = f"{line.step} ({parts})" if parts else line.step
        merged.setdefault((line.model or "", step, line.why), []).extend(filter(None, [line.dataset]))
    return [(model, step, abbreviate(sets, 3), why) for (model, step, why), sets in merged.items()]
