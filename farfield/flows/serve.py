"""Scheduled runs for an installed package."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from farfield._utils import children
from farfield._utils.hashing import JsonObject
from farfield.errors import FarfieldError, InputError, require_posix
from farfield.flows.prefect.schedules import Schedule
from farfield.study import load_study

log = logging.getLogger(__name__)


def serve(study: Path, cron: str, timezone: str, port: int, parameters: JsonObject, *, verbose: bool) -> None:
    """Deploy the refresh flow on a schedule, and run it until interrupted."""
    parameters = {"study": str(study.absolute()), **parameters}
    serve_flow("refresh", load_study(study).name, cron, timezone, port, parameters, verbose=verbose)


def serve_flow(
    flow: str, name: str, cron: str, timezone: str, port: int, parameters: JsonObject, *, verbose: bool
) -> None:
    """Deploy a flow of `pipeline` under a name, and run it on a schedule until interrupted."""
    require_posix("Serving a schedule")

    from prefect.client.schemas.schedules import CronSchedule
    from pydantic import ValidationError

    from farfield.flows.prefect.server import client_environment, prefect_api

    try:
        CronSchedule(cron=cron, timezone=timezone)
    except (ValidationError, ValueError):
        raise InputError(
            f"Cannot schedule {cron!r} in {timezone!r}. Give five cron fields, as in '0 2 * * *', and "
            "a zone such as Europe/Paris."
        ) from None
    schedule = Schedule(flow, name, cron, timezone, parameters)
    with _locked(schedule), prefect_api(verbose=verbose, port=port) as connect, connect() as url:
        environment = client_environment()
        if not verbose:
            environment["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "WARNING"
        # In a child, so that the runs which it starts end with this process too.
        runner = children.spawn("farfield.flows.runner_process", json.dumps(vars(schedule)), env=environment)
        try:
            log.info(
                "Serving %s on the schedule %r (%s). Watch it at %s",
                name,
                cron,
                timezone,
                url.removesuffix("/api"),
            )
            raise FarfieldError(f"Prefect's runner ended with status {runner.wait()}.")
        finally:
            children.stop(runner, patience=3)  # time to pause its schedule


@contextlib.contextmanager
def _locked(schedule: Schedule) -> Iterator[None]:
    """Be the only process that serves a schedule. The system frees the lock, however the process ends."""
    from filelock import FileLock, Timeout

    from farfield.flows.prefect.access import serving_folder

    try:
        lock = FileLock(serving_folder() / f"{schedule.identity}.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{schedule.name} is already being served on this machine. Stop that process first."
        ) from None
    with lock:
        yield
