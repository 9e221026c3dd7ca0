"""What a person sees in Prefect's UI: run names, logs, progress, results and alarms."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from prefect import get_client, get_run_logger, runtime
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.events import Event

from farfield._utils.hashing import digest_json
from farfield._utils.progress import Advance, Pace, listening
from farfield.study import Study

if TYPE_CHECKING:
    from farfield.monitoring.result import Monitoring

_PROGRESS_SECONDS = 5
ALARM = "farfield.monitor.alarm"
_MAX_ROWS = 100


def dated(name: str) -> str:
    return f"{name} {datetime.now(UTC):%Y-%m-%d %H:%M}"


def named_after(parameter: str) -> Callable[[], str]:
    """Make a function that names a deployed flow's run after the path in one of its parameters."""
    return lambda: dated(Path(runtime.flow_run.parameters[parameter]).name)


@contextlib.contextmanager
def to_prefect(*, verbose: bool = False) -> Iterator[None]:
    """Send farfield's log and progress to the flow run. `verbose` adds the tracebacks of failed steps."""
    target, ours = get_run_logger(), logging.getLogger("farfield")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            target.log(max(record.levelno, logging.INFO), self.format(record))

    min_level = logging.DEBUG if verbose else logging.INFO
    handler, level = Forward(min_level), ours.level
    ours.addHandler(handler)
    ours.setLevel(min(ours.getEffectiveLevel(), min_level))
    try:
        with listening(_progress_artifact):
            yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(level)


@contextlib.contextmanager
def _progress_artifact(label: str, total: int, unit: str) -> Iterator[Advance]:
    """Show a progress bar, once the work has lasted long enough to need one."""
    pace, artifact = Pace(total, unit), None

    def advance(amount: int) -> None:
        nonlocal artifact
        pace.done += amount
        if pace.due(_PROGRESS_SECONDS) or (artifact and pace.done >= total):
            with contextlib.suppress(Exception):  # a busy server must not fail the work
                if artifact is None:
                    artifact = create_progress_artifact(100 * pace.done / total, description=label)
                else:
                    update_progress_artifact(artifact, 100 * pace.done / total)

    yield advance


def publish_results(study: Study, run_id: str | None) -> None:
    """Attach a run's summary to the flow run, as artifacts."""
    from farfield.query import open_store
    from farfield.query.formats import cells
    from farfield.query.summary import summary_sections

    results = open_store(study.store, study=study.name, run=run_id)
    key = re.sub(r"[^a-z0-9]+", "-", f"farfield-{study.name.lower()}").strip("-")
    sections = summary_sections(results)
    if tables := [section for section in sections if section.table is not None]:
        assert tables[0].table is not None
        header, *body = cells(tables[0].table)
        rows = [dict(zip(header, row, strict=True)) for row in body]
        create_table_artifact(rows, key=key, description=tables[0].title)
    create_markdown_artifact("\n\n".join(section.markdown() for section in sections), key=f"{key}-summary")


def announce(result: "Monitoring") -> None:
    """Send an event for each unreported alarm, and attach the table of batches to the flow run."""
    history = digest_json(result.history.pinned_as)[:12]
    resource = {
        "prefect.resource.id": f"farfield.monitor.{history}",
        "prefect.resource.name": result.history.name,
    }
    run = {
        "prefect.resource.id": f"prefect.flow-run.{runtime.flow_run.id}",
        "prefect.resource.role": "flow-run",
    }
    events = []
    for batch in result.alarms:
        payload = {
            "message": batch.describe(),
            "detector": result.detector,
            "batch": batch.batch,
            "images": batch.images,
            "flagged": batch.flagged,
            "p_value": batch.p_value,
            "ood_share_at_least": batch.ood_share_at_least,
            "reasons": batch.reasons,
        }
        event = Event.model_validate(
            {"event": ALARM, "resource": resource, "related": [run], "payload": payload}
        )
        events.append(event.model_dump(mode="json"))
    if events:
        # `emit_event` only queues an event. This raises unless the server has accepted them all.
        with get_client(sync_client=True) as client:
            client.request("POST", "/events", json=events).raise_for_status()
        result.mark_reported()
    header, *rows = result.rows
    if rows:
        table = [dict(zip(header, row, strict=True)) for row in rows[-_MAX_ROWS:]]
        create_table_artifact(table, key=f"farfield-monitor-{history}", description=result.headline)
