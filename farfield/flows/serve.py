"""Serving a flow on a schedule, for `serve` and `monitor --cron`."""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from farfield._utils import children
from farfield._utils.hashing import JsonObject, digest_json
from farfield.errors import FarfieldError, InputError, require_posix
from farfield.study import load_study

log = logging.getLogger(__name__)

# The parameters of each flow that say what is served. The others may change from one start to the next.
_SUBJECT = {"refresh": ("study",), "monitor": ("detector", "folder", "store", "name")}


@dataclass(frozen=True)
class Schedule:
    """A flow of `pipeline`, with its parameters and times."""

    flow: str
    name: str
    cron: str
    timezone: str
    parameters: JsonObject

    @property
    def identity(self) -> str:
        """Hash the served paths, the host and the user.

        Two machines may hold different projects at one path.
        """
        return digest_json([socket.gethostname(), os.getuid(), self.flow, self.subject(self.parameters)])[:10]

    @property
    def slug(self) -> str:
        """Return the name in characters that Prefect allows."""
        return "".join(character if character.isalnum() else "-" for character in self.name)

    def subject(self, parameters: JsonObject) -> list[str]:
        """Return the study or monitor that these parameters name, with its paths resolved."""
        values = [str(parameters.get(name)) for name in _SUBJECT[self.flow]]
        return [_canonical(Path(value)) if Path(value).is_absolute() else value for value in values]


def _canonical(path: Path) -> str:
    # Two projects may link to one study file, whose relative paths then differ.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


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
            children.stop(runner, grace_seconds=3)  # time to pause its schedule


@contextlib.contextmanager
def _locked(schedule: Schedule) -> Iterator[None]:
    """Be the only process that serves a schedule. The system frees the lock, however the process ends."""
    from filelock import FileLock, Timeout

    from farfield.flows.prefect.server import serving_folder

    try:
        lock = FileLock(serving_folder() / f"{schedule.identity}.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"{schedule.name} is already being served on this machine. Stop that process first."
        ) from None
    with lock:
        yield
