"""The Prefect flows that deployments name. Each calls the same body as its command and its function."""

from prefect import flow
from prefect.artifacts import create_markdown_artifact

from farfield.errors import DamagedArtifactError, abbreviate
from farfield.flows.prefect import reporting
from farfield.flows.prefect.engine import farfield_flow
from farfield.flows.study import run_study
from farfield.steps.core.workers import Compute
from farfield.storage.store import Store
from farfield.study import load_study


@farfield_flow("refresh", reporting.named_after("study"))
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
    compute = Compute(scheduler, workers, device, sweep_device, compile, "tasks", verbose)
    with reporting.to_prefect(verbose=verbose):
        run_study(study, compute, models or (), reread=reread).report_to_prefect()


@flow(name="farfield-verify", flow_run_name=reporting.named_after("study"), persist_result=False)
def verify(study: str) -> None:
    """Check every checksum in the study's store. It fails if anything is damaged, and changes nothing."""
    from farfield.storage.upkeep.verify import verify as verify_store

    result = verify_store(Store(load_study(study).store))
    create_markdown_artifact(result.summary, key="farfield-verify")
    if result.damage:
        raise DamagedArtifactError(f"{result.summary} {abbreviate([item.path for item in result.damage])}")


@farfield_flow("monitor", reporting.named_after("folder"))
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
    from farfield.monitoring.watch import Watch, WatchOptions

    options = WatchOptions(
        detector, folder, store, page, level, min_share, study, name, checkpoint, trust_code, pictures
    )
    with reporting.to_prefect(verbose=verbose):
        compute = Compute(scheduler, workers, device, engine="tasks", verbose=verbose)
        Watch(options).check(compute, announce=reporting.announce)
