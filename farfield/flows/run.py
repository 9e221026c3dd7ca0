"""Starting a run. Prefect and Dask are imported only once it is known that there is work for them."""

import contextlib
from collections.abc import Sequence

from farfield._utils.display import showing_progress
from farfield.errors import require_known
from farfield.flows.local import run_locally
from farfield.flows.state import RunRecord, open_run
from farfield.steps.core.workers import Compute
from farfield.study import StudyLike


def run(
    study: StudyLike,
    *,
    models: Sequence[str] = (),
    engine: str = "prefect",
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    sweep_device: str | None = None,
    compile: bool = False,
    reread: bool = False,
    quiet: bool = False,
    verbose: bool = False,
) -> RunRecord:
    """Compute whatever a study lacks, and publish it.

    Parameters
    ----------
    study
        A study file, or a mapping with the same keys. In a mapping, precomputed embeddings may be arrays:
        `X`, `(X, y)` or `(X, y, logits)`.
    models
        Compute only these models' steps.
    engine
        `prefect` keeps the run's history in Prefect. `local` gives the same results with no server.
    scheduler
        The address of a `dask.distributed` scheduler. The default is a local cluster of `workers` processes.
    device, sweep_device
        Where networks run (`auto`, `cpu`, `cuda`, `mps`), and where the analysis does (`cuda`, `numpy`, or
        `cpu` for torch on the CPU). By default that is a GPU with fast float64, or else NumPy.
    compile
        Run the networks under `torch.compile`, which pays for itself on large sets. It changes no key.
    reread
        Read every file again, even if its size and times have not changed.
    quiet, verbose
        Show no progress; show Prefect's and Dask's logs too.

    Returns
    -------
    The record that `farfield run --json` prints. If some steps failed, the rest is published, and
    `RunFailedError` is raised with that record.
    """
    require_known("engine", engine, ("prefect", "local"))
    compute = Compute(scheduler, workers, device, sweep_device, compile)
    with (
        contextlib.nullcontext() if quiet else showing_progress(verbose=verbose),
        open_run(study, models, reread=reread) as state,
    ):
        if not state.plan().todo:
            state.publish()
        elif engine == "local":
            run_locally(state, compute, verbose=verbose)
        else:
            from farfield.flows.prefect.engine import run_as_flow

            run_as_flow(state, compute, verbose=verbose)
    state.raise_failures()
    return state.record()
