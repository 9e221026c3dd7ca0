"""The Prefect flows that deployments name."""

from prefect import flow
from prefect.artifacts import create_markdown_artifact
from prefect.task_runners import ThreadPoolTaskRunner

from farfield.errors import DamagedArtifactError, abbreviate, pluralise
from farfield.flows.dask.cluster import open_context
from farfield.flows.prefect import alarms, engine, reporting
from farfield.flows.scheduler import MOST_AT_ONCE
from farfield.flows.state import Run, open_run
from farfield.steps.core.workers import Compute
from farfield.storage.store import Store
from farfield.study import load_study


@engine.refresh_flow(reporting.run_name)
def refresh(
    study: str,
    models: list[str] | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    sweep_device: str | None = None,
    verbose: bool = False,
    compile: bool = False,
    reread: bool = False,
) -> None:
    """Read the study, compute what it lacks, and publish. The parameters are those of `farfield.run`."""
    compute = Compute(scheduler, workers, device, sweep_device, compile)
    with reporting.to_prefect(verbose=verbose), open_run(study, models or (), reread=reread) as state:
        if state.plan().todo:
            with open_context(state, compute, verbose=verbose) as (ctx, lease):
                state.complete(engine.as_tasks(ctx), ctx, lease)
        else:
            state.publish()
        reporting.publish_results(state)
    state.raise_failures()


@flow(name="farfield-verify", flow_run_name=reporting.run_name, persist_result=False)
def verify(study: str) -> None:
    """Check every checksum in the study's store. It fails if anything is damaged, and changes nothing."""
    from farfield.storage.verify import verify as verify_store

    result = verify_store(Store(load_study(study).store))
    checked, damaged = pluralise(result.artifacts, "artifact"), pluralise(len(result.damage), "file")
    summary = f"{checked} checked, {damaged} damaged."
    create_markdown_artifact(summary, key="farfield-verify")
    if result.damage:
        raise DamagedArtifactError(f"{summary} {abbreviate([item.path for item in result.damage])}")


@flow(
    name="farfield-monitor",
    flow_run_name=alarms.run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=MOST_AT_ONCE),
    persist_result=False,
)
def monitor(
    detector: str,
    folder: str,
    store: str,
    page: str | None = None,
    level: float = 0.01,
    min_share: float = 0.0,
    study: str | None = None,
    name: str | None = None,
    checkpoint: str | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    verbose: bool = False,
    trust_code: bool = False,
    pictures: bool = True,
) -> None:
    """Test each new batch, and emit an event for each alarm. The parameters are `farfield.monitor`'s."""
    from farfield.monitoring.watch import Watch, raise_failures

    def complete(state: Run) -> None:
        with open_context(state, Compute(scheduler, workers, device), verbose=verbose) as (ctx, lease):
            state.complete(engine.as_tasks(ctx), ctx, lease)

    with reporting.to_prefect(verbose=verbose):
        watch = Watch.open(
            detector, folder, store, page, level, min_share, study, name, checkpoint, trust_code
        )
        result, scanned = watch.check(complete)
        alarms.announce(result)
        watch.write_page(result, scanned, pictures=pictures)
    raise_failures(result)
