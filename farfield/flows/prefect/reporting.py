"""What a person sees in Prefect's UI: run names, logs, progress and the results."""

import contextlib
import logging
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from prefect import get_run_logger, runtime
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)

from farfield._utils.progress import Advance, Pace, listening
from farfield.flows.state import Run

_PROGRESS_SECONDS = 5


def dated(name: str) -> str:
    return f"{name} {datetime.now(UTC):%Y-%m-%d %H:%M}"


def run_name() -> str:
    """The name of a deployed flow's run, from its parameter `study`."""
    return dated(Path(runtime.flow_run.parameters["study"]).name)


@contextlib.contextmanager
def to_prefect(*, verbose: bool = False) -> Iterator[None]:
    """Send farfield's log and progress to the flow run. `verbose` adds the tracebacks of failed steps."""
    target, ours = get_run_logger(), logging.getLogger("farfield")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            target.log(max(record.levelno, logging.INFO), self.format(record))

    least = logging.DEBUG if verbose else logging.INFO
    handler, level = Forward(least), ours.level
    ours.addHandler(handler)
    ours.setLevel(min(ours.getEffectiveLevel(), least))
    try:
        with listening(_progress_artifact):
            yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(level)


@contextlib.contextmanager
def _progress_artifact(label: str, total: int, unit: str) -> Iterator[Advance]:
    """A progress bar, for work that lasts long enough to need one."""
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


def publish_results(state: Run) -> None:
    from farfield.query import open_store
    from farfield.query.formats import cells
    from farfield.query.summary import summary_sections

    study = state.inputs.study
    results = open_store(study.store, study=study.name, run=state.run_id)
    key = re.sub(r"[^a-z0-9]+", "-", f"farfield-{study.name.lower()}").strip("-")
    sections = summary_sections(results)
    if tables := [section for section in sections if section.table is not None]:
        assert tables[0].table is not None
        header, *body = cells(tables[0].table)
        rows = [dict(zip(header, row, strict=True)) for row in body]
        create_table_artifact(rows, key=key, description=tables[0].title)
    create_markdown_artifact("\n\n".join(section.markdown() for section in sections), key=f"{key}-summary")
