"""Starting a run. Prefect and Dask are imported only once it is known that there is work."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from farfield._utils.display import showing_progress
from farfield.errors import InputError, RunFailedError, abbreviate, require_known
from farfield.pipeline.jobs import Compute, label
from farfield.pipeline.running import Run
from farfield.pipeline.survey import take_survey
from farfield.study import StudyLike, load_study


def run(
    study: StudyLike,
    *,
    models: Sequence[str] = (),
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    sweep_device: str | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> dict[str, Any]:
    """Compute whatever a study lacks, and publish it.

    Parameters
    ----------
    study
        A study file, or a mapping with the same keys. In a mapping, precomputed embeddings may be arrays:
        `X`, `(X, y)` or `(X, y, logits)`.
    models
        Compute only these models' steps.
    scheduler
        The address of a `dask.distributed` scheduler. The default is a local cluster of `workers` processes.
    device, sweep_device
        Where networks run (`auto`, `cpu`, `cuda`, `mps`), and a torch device for the sweep's products.
    quiet, verbose
        Show no progress; show Prefect's and Dask's logs too.

    Returns
    -------
    The record that `farfield run --json` prints. If some steps failed, the rest is published, and
    `RunFailedError` is raised with that record.
    """
    compute = checked_compute(scheduler, workers, device, sweep_device)
    with (
        contextlib.nullcontext() if quiet else showing_progress(verbose=verbose),
        prepared(study, models) as state,
    ):
        if state.plan().todo:
            from farfield.flows.pipeline import refresh_here

            refresh_here(state, compute, verbose=verbose)
        else:
            state.publish()
    raise_failures(state)
    return state.record()


def checked_compute(
    scheduler: str | None, workers: int | None, device: str, sweep_device: str | None
) -> Compute:
    require_known("device", device, ("auto", "cpu", "cuda", "mps"))
    require_known("sweep device", sweep_device or "cpu", ("cpu", "cuda"))
    if workers is not None and (workers < 1 or scheduler):
        raise InputError("`workers` is the size of the local cluster: at least 1, and not with a scheduler.")
    return Compute(scheduler, workers, device, sweep_device)


@contextlib.contextmanager
def prepared(study: StudyLike, models: Sequence[str]) -> Iterator[Run]:
    """A run whose study and data have been read and checked."""
    with tempfile.TemporaryDirectory(prefix="farfield-") as spool:
        state = Run(
            take_survey(load_study(study, Path(spool)), download=True),
            [models] if isinstance(models, str) else models,
        )
        state.check_models()
        yield state


def raise_failures(state: Run) -> None:
    record = state.record()
    if failed := record["failed"]:
        lines = [
            f"{label(item['step'], item['model'], item['dataset'])} failed: {item['error']}"
            for item in failed
        ]
        raise RunFailedError(abbreviate(lines, 12, "\n") + "\nEverything else was published.", record)
