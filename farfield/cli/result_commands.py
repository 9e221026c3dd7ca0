"""The commands that read results."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from farfield._utils.names import FPR_MEANINGS
from farfield.cli.arguments import AsJson, Device, Models, RunId, StudyName, StudyOrStore
from farfield.cli.printing import print_json, print_rows, print_summary, say
from farfield.errors import InputError, require_known
from farfield.query.tables import TABLES

if TYPE_CHECKING:
    import pandas as pd

    from farfield.query import Results

_FORMATS = {".csv": "csv", ".md": "markdown", ".tex": "latex", ".json": "json", ".txt": "text"}


def results(
    source: StudyOrStore,
    table: Annotated[str, Option(metavar="NAME", help=f"One of: {', '.join(TABLES)}.")] = "summary",
    kind: Annotated[
        str | None,
        Option("--format", metavar="text|csv|markdown|latex|json", help="The default follows --output."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
    model: Models = None,
    dataset: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this data set. May be repeated.")
    ] = None,
    study: StudyName = None,
    run: RunId = None,
) -> None:
    """Print or export a table."""
    from farfield.query import open_store
    from farfield.query.formats import as_csv, as_json, as_latex, as_markdown, cells

    table = table.replace("-", "_")
    require_known("table", table, TABLES)
    kind = kind or (_FORMATS.get(output.suffix.lower(), "csv") if output else "text")
    require_known("format", kind, _FORMATS.values())
    opened = open_store(source, study, run)
    if (table, kind) == ("summary", "text") and not (model or dataset or output):
        print_summary(opened)
        return
    frame = _table(
        opened,
        "by_dataset" if table == "summary" and dataset else table,
        {"model": model, "dataset": dataset},
    )
    if kind == "text" and not output:
        if TABLES[table].by_metric:
            say(f"By {opened.metric}: {FPR_MEANINGS[opened.metric]}.", "bold")
        print_rows(cells(frame))
        return
    if table in ("summary", "by_dataset"):
        frame = frame.assign(metric=opened.metric)
    writers: dict[str, Any] = {"csv": as_csv, "latex": as_latex, "json": as_json}
    text = writers.get(kind, as_markdown)(frame)
    if output:
        output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")


def _table(opened: "Results", name: str, filters: dict[str, list[str] | None]) -> "pd.DataFrame":
    frame = TABLES[name].build(opened)
    for column, wanted in filters.items():
        for value in wanted or ():
            require_known(column, value, opened.models if column == "model" else opened.datasets)
            if column not in frame:
                raise InputError(f"The table {name} has no {column} to choose by.")
        frame = frame[frame[column].isin(wanted)] if wanted else frame
    return frame


def report(
    source: StudyOrStore,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.html")] = Path("report.html"),
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also write every figure there, as SVG and PDF.")
    ] = None,
    study: StudyName = None,
    run: RunId = None,
) -> None:
    """Write one self-contained HTML page about the study."""
    from farfield.query import open_store
    from farfield.report import write_report

    write_report(open_store(source, study, run), output, figures=figures)
    say(f"Wrote {output}")


def neighbours(
    source: StudyOrStore,
    sample: Annotated[
        str, Argument(help="An image file; or with --dataset, a sample's path or number.", show_default=False)
    ],
    model: Annotated[str | None, Option(metavar="NAME", help="The default is the recommended one.")] = None,
    dataset: Annotated[str | None, Option(metavar="NAME", help="The data set that the sample is in.")] = None,
    k: Annotated[int, Option("-k", min=1, help="How many.")] = 5,
    device: Device = "auto",
    as_json: AsJson = False,
    study: StudyName = None,
) -> None:
    """List the train rows nearest to an image or a sample, to see why it was accepted."""
    from farfield.query import open_store
    from farfield.query.formats import cells

    opened = open_store(source, study)
    model = model or opened.recommendation().model
    if dataset:
        table = opened.neighbours(model, dataset, int(sample) if sample.isdecimal() else sample, k=k)
    else:
        from farfield.deploy.exporting import embed_images

        table = opened.neighbours(model, embedding=embed_images(opened, model, [sample], device), k=k)
    if as_json:
        print_json(table.to_dict("records"))
    else:
        print_rows(cells(table))
