"""Scheduled runs for an installed package."""

import json
import logging
import sys
from pathlib import Path

from farfield._utils import children
from farfield._utils.hashing import JsonObject
from farfield.errors import FarfieldError, InputError, require_posix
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

    from farfield.flows.prefect.server import prefect_api

    try:
        CronSchedule(cron=cron, timezone=timezone)
    except (ValidationError, ValueError):
        raise InputError(
            f"Cannot schedule {cron!r} in {timezone!r}. Give five cron fields, as in '0 2 * * *', and "
            "a zone such as Europe/Paris."
        ) from None
    with prefect_api(verbose=verbose, port=port) as connect, connect() as url:
        deployment = [flow, name, cron, timezone, parameters]
        environment = {"PREFECT_API_URL": url} | (
            {} if verbose else {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING"}
        )
        # In a child, so that the runs which it starts end with this process too.
        runner = children.spawn(__name__, json.dumps(deployment), env=environment)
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


def _run(flow: str, name: str, cron: str, timezone: str, parameters: JsonObject) -> None:
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.schedules import Cron
    from prefect.types.entrypoint import EntrypointType

    from farfield.flows import pipeline

    getattr(pipeline, flow).serve(
        name="".join(character if character.isalnum() else "-" for character in name),
        schedule=Cron(cron, timezone=timezone),
        parameters=dict(parameters),
        # After an outage the missed runs would otherwise all start together.
        global_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
        entrypoint_type=EntrypointType.MODULE_PATH,
        print_starting_message=False,
    )


if __name__ == "__main__":
    children.end_with_parent()
    _run(*json.loads(sys.argv[1]))
