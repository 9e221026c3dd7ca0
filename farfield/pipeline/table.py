"""The table of steps. Functions are named, not imported, so that planning stays light.

A change to a step's result must raise its version.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from farfield.pipeline.jobs import Job, Workshop
from farfield.storage.store import Store


@dataclass(frozen=True)
class Step:
    """`function` is `module:name` within `farfield.pipeline.steps`.

    A `whole` step is `function(job, store)`, and runs on one worker. A `split` step is
    `function(jobs, workshop)`, and hands out its own fine work. Steps that share a `lane` take turns,
    because each fills all the workers or their memory.
    """

    function: str
    version: int = 1
    kind: Literal["whole", "split"] = "whole"
    lane: str | None = None


STEPS = {
    "screen": Step("indexing:screen", kind="split"),
    "index": Step("indexing:index", kind="split"),
    "train": Step("training:train", kind="split", lane="network"),
    "resolve": Step("embedding:resolve", kind="split", lane="network"),
    "embed": Step("embedding:embed", kind="split", lane="network"),
    "import": Step("importing:import_embeddings"),
    "moments": Step("sweep:moments", kind="split", lane="moments"),
    "fit": Step("sweep:fit", kind="split"),
    "score": Step("sweep:score", kind="split"),
    "head": Step("classifying:head"),
    "rival_fit": Step("rivals:fit"),
    "rival_score": Step("rivals:score", kind="split"),
    "metrics": Step("measuring:metrics"),
    "bootstrap": Step("measuring:bootstrap", kind="split"),
    "accuracy": Step("classifying:accuracy"),
    "geometry": Step("describing:geometry"),
    "directions": Step("describing:directions"),
    "ablation": Step("describing:ablation"),
    "id_only": Step("measuring:id_only"),
    "probe": Step("classifying:probe"),
    "sensitivity": Step("training:sensitivity", kind="split", lane="network"),
    "selection": Step("comparing:selection"),
    "correlation": Step("comparing:correlation"),
}


def perform(jobs: Sequence[Job], workshop: Workshop) -> None:
    """Do one batch of jobs, all of one step."""
    step = STEPS[jobs[0].step]
    if step.kind == "split":
        _function(step)(jobs, workshop)
    else:
        workshop.call(_perform_whole, jobs, workshop.store)


def _perform_whole(jobs: Sequence[Job], store: Store) -> None:
    for job in jobs:
        if not store.has(job.key):
            _function(STEPS[job.step])(job, store)


def _function(step: Step) -> Any:
    module, _, name = step.function.partition(":")
    return getattr(importlib.import_module(f"farfield.pipeline.steps.{module}"), name)
