"""What a monitor's flow run tells Prefect: an event for each alarm, and the table of batches."""

from pathlib import Path
from typing import TYPE_CHECKING

from prefect import runtime
from prefect.artifacts import create_table_artifact
from prefect.events import emit_event

from farfield._utils.hashing import digest_json
from farfield.flows.prefect.reporting import dated

if TYPE_CHECKING:
    from farfield.monitoring.history import Monitoring

ALARM = "farfield.monitor.alarm"
_MOST_ROWS = 100


def run_name() -> str:
    """The name of a monitor's flow run, from its parameter `folder`."""
    return dated(Path(runtime.flow_run.parameters["folder"]).name)


def announce(result: "Monitoring") -> None:
    history = digest_json(result.history.pinned_as)[:12]
    resource = {
        "prefect.resource.id": f"farfield.monitor.{history}",
        "prefect.resource.name": result.history.name,
    }
    for batch in result.alarms:
        payload = {
            "message": batch.describe(),
            "detector": result.detector,
            "batch": batch.batch,
            "images": batch.images,
            "flagged": batch.flagged,
            "p_value": batch.p_value,
            "ood_share_at_least": batch.ood_share_at_least,
        }
        emit_event(ALARM, resource, payload=payload)
    header, *rows = result.rows
    if rows:
        table = [dict(zip(header, row, strict=True)) for row in rows[-_MOST_ROWS:]]
        create_table_artifact(table, key=f"farfield-monitor-{history}", description=result.headline)
