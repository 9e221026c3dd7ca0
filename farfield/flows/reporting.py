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
from farfield.pipeline.running import Run

_PROGRESS_SECONDS = 5


def run_name() -> str:
    return f"{Path(runtime.flow_run.parameters['study']).name} {datetime.now(UTC):%Y-%m-%d %H:%M}"


@contextlib.contextmanager
def to_prefect() -> Iterator[None]:
    """Send farfield's log and progress to the flow run."""
    target, ours = get_run_logger(), logging.getLogger("farfield")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            target.log(record.levelno, record.getMessage())

    handler, level = Forward(logging.INFO), ours.level
    ours.addHandler(handler)
    ours.setLevel(min(ours.getEffectiveLevel(), logging.INFO))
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
    from farfield.query.summary import summary_sections

    study = state.survey.study
    results = open_store(study.store, study=study.name, run=state.run_id)
    key = re.sub(r"[^a-z0-9]+", "-", f"farfield-{study.name.lower()}").strip("-")
    sections = summary_sections(results)
    if tables := [section for section in sections if section.table is not None]:
        assert tables[0].table is not None
        create_table_artifact(
            tables[0].table.astype(str).to_dict("records"), key=key, description=tables[0].title
        )
    create_markdown_artifact("\n\n".join(section.markdown() for section in sections), key=f"{key}-summary")
