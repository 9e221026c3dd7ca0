"""The commands that read results."""

import io
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

from typer import Argument, Option

from farfield._utils.names import FPR_MEANINGS, TRAIN
from farfield.cli.arguments import AsJson, Device, Models, NoPictures, RunId, StudyName, StudyOrStore
from farfield.cli.printing import print_json, print_rows, print_summary, say
from farfield.errors import InputError, require_known
from farfield.query.tables import BY_METRIC, TABLES, build_table

if TYPE_CHECKING:
    import pandas as pd

    from farfield.query import Results

_FORMATS = {".csv": "csv", ".md": "markdown", ".tex": "latex", ".json": "json", ".txt": "text"}
_MAX_CHANGES = 20

Filters = dict[str, list[str]]
"""The models and the data sets to keep. An empty list keeps all."""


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
    full_spectrum: Annotated[
        bool, Option("--full-spectrum", help="The leaderboard, with the shifted sets counted as ID.")
    ] = False,
    against: Annotated[str | None, Option(metavar="RUN", help="Show what changed since this run.")] = None,
    versus: Annotated[
        str | None, Option(metavar="NAME", help="Compare --model, or the recommended one, with this model.")
    ] = None,
    intervals: Annotated[
        bool, Option("--intervals", help="The leaderboard, with a 95% interval after each figure.")
    ] = False,
) -> None:
    """Print or export a table."""
    from farfield.query import open_store
    from farfield.query.results import output_destination
    from farfield.writing.kinds import TABLE

    table = "leaderboard" if (full_spectrum or intervals) and table == "summary" else table.replace("-", "_")
    require_known("table", table, TABLES)
    kind = kind or (_format_of(output) if output else "text")
    require_known("format", kind, _FORMATS.values())
    if (full_spectrum or intervals) and table != "leaderboard":
        raise InputError("--full-spectrum and --intervals are for the leaderboard alone.")
    if sum([table != "summary", bool(against), bool(versus)]) > 1:
        raise InputError(
            f"--{'versus' if versus else 'against'} is a table of its own, so ask for no other with it."
        )
    opened = open_store(source, study, run)
    filters = {"model": model or [], "dataset": dataset or []}
    for column, known in (("model", opened.models), ("dataset", opened.datasets)):
        for name in filters[column]:
            require_known(column, name, known)

    destination = output_destination(opened, output, TABLE) if output else None
    text = io.StringIO() if output else None
    if against:
        _write_changes(opened, against, filters, kind, text)
    elif versus:
        _write_versus(opened, versus, filters, kind, text)
    elif (table, kind) == ("summary", "text") and not (model or dataset):
        print_summary(opened, file=text)
    elif table == "leaderboard":
        board = _filtered(opened.leaderboard(full_spectrum=full_spectrum), "leaderboard", filters)
        _write_leaderboard(board, opened.metric, kind, text, intervals=intervals)
    else:
        _write_table(opened, "by_dataset" if table == "summary" and dataset else table, filters, kind, text)
    if destination and text:
        destination.write_bytes(text.getvalue().encode())


def _format_of(file: Path) -> str:
    suffix = file.suffix.lower() or ".csv"
    if suffix not in _FORMATS:
        raise InputError(
            f"Cannot tell the format of {file}. Give --format, or end its name in {', '.join(_FORMATS)}."
        )
    return _FORMATS[suffix]


def _write_table(opened: "Results", name: str, filters: Filters, kind: str, file: IO[str] | None) -> None:
    frame = build_table(opened, name, *filters.values())
    if kind == "text" and name in BY_METRIC:
        say(f"By {opened.metric}: {FPR_MEANINGS[opened.metric]}.", "bold", file=file)
    elif name in ("summary", "by_dataset"):
        frame = frame.assign(metric=opened.metric)
    _write(_filtered(frame, name, filters), kind, file)


def _write_leaderboard(
    board: "pd.DataFrame", metric: str, kind: str, file: IO[str] | None, *, intervals: bool
) -> None:
    """Write the leaderboard: a row for each group for programs, and the groups side by side for readers."""
    from farfield.query.formats import as_latex, as_markdown, marked_up
    from farfield.query.leaderboard import side_by_side

    if kind in ("csv", "json"):
        _write(board, kind, file)
        return
    wide, layout = side_by_side(board, metric, intervals=intervals)
    if kind == "text":
        meanings = " ".join(f"{name} is {meaning}." for name, meaning in FPR_MEANINGS.items())
        say(f"In percent. {meanings}", "bold", file=file)
        print_rows(marked_up(wide, layout), file)
    else:
        print((as_latex if kind == "latex" else as_markdown)(wide, layout), end="", file=file)


def _write_versus(opened: "Results", second: str, filters: Filters, kind: str, file: IO[str] | None) -> None:
    """Write two models' differences. Text has only the study's FPR, and by default only its means."""
    from farfield.query.versus import ALL_SETS

    first, *more = filters["model"] or [opened.recommendation().model]
    if more or first == second:
        raise InputError(f"--versus compares two different models, so give one --model other than {second}.")
    table = _filtered(opened.compare_models(first, second), "of differences", {"dataset": filters["dataset"]})
    if kind == "text":
        table = table[table["metric"] == opened.metric].drop(columns="metric")
        if (is_mean := table["dataset"] == ALL_SETS).any():
            table = table[is_mean]
        title = f"{opened.metric} of {first} (first) and {second} (second). Lower is better."
        say(f"{title} low and high are the difference's 95% interval.", "bold", prose=True, file=file)
        table = table.round(3)
    _write(table, kind, file)


def _write_changes(
    opened: "Results", against: str, filters: Filters, kind: str, file: IO[str] | None
) -> None:
    """Write what changed: as text the inputs and largest changes, and otherwise every figure that moved."""
    changes = opened.compare(against)
    if kind != "text":
        _write(_filtered(changes.metrics, "of changes", filters), kind, file)
        return
    say(repr(changes), "bold", file=file)
    largest = _filtered(changes.headline(opened.metric), "of changes", filters).head(_MAX_CHANGES)
    for title, frame in (
        ("Inputs", changes.inputs),
        ("The largest changes, at beta 1 and of the rivals", largest),
    ):
        if len(frame):
            say(f"\n{title}", "bold", file=file)
            _write(frame, kind, file)


def _filtered(frame: "pd.DataFrame", name: str, filters: Filters) -> "pd.DataFrame":
    for column, wanted in filters.items():
        if wanted and column not in frame:
            raise InputError(f"The table {name} has no {column} to choose by.")
        frame = frame[frame[column].isin(wanted)] if wanted else frame
    return frame


def _write(frame: "pd.DataFrame", kind: str, file: IO[str] | None) -> None:
    from farfield.query.formats import as_csv, as_json, as_latex, as_markdown, cells

    if kind == "text":
        print_rows(cells(frame), file)
    else:
        writers = {"csv": as_csv, "json": as_json, "latex": as_latex, "markdown": as_markdown}
        print(writers[kind](frame), end="", file=file)


def report(
    source: StudyOrStore,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.html")] = Path("report.html"),
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also write every figure there, as SVG and PDF.")
    ] = None,
    study: StudyName = None,
    run: RunId = None,
    no_pictures: NoPictures = False,
) -> None:
    """Write one self-contained HTML page about the study."""
    from farfield.query import open_store
    from farfield.report import write_report

    write_report(open_store(source, study, run), output, figures=figures, pictures=not no_pictures)
    say(f"Wrote {output}")


def neighbours(
    source: StudyOrStore,
    samples: Annotated[
        list[str],
        Argument(help="Image files; or with --dataset, samples' paths or numbers.", show_default=False),
    ],
    model: Annotated[str | None, Option(metavar="NAME", help="The default is the recommended one.")] = None,
    dataset: Annotated[str | None, Option(metavar="NAME", help="The data set of the samples.")] = None,
    among: Annotated[str, Option(metavar="NAME", help="The data set to search.")] = TRAIN,
    k: Annotated[int, Option("-k", min=1, help="How many.")] = 5,
    device: Device = "auto",
    as_json: AsJson = False,
    study: StudyName = None,
) -> None:
    """List the images nearest to new ones or to samples, to see why they were accepted."""
    from farfield.query import open_store
    from farfield.query.formats import cells

    opened = open_store(source, study)
    model = model or opened.recommendation().model
    if dataset:
        wanted = [int(sample) if sample.isdecimal() else sample for sample in samples]
        table = opened.neighbours(model, dataset, wanted, among=among, k=k)
    else:
        table = opened.neighbours(model, image=samples, among=among, k=k, device=device)
    if len(samples) == 1:
        table = table.drop(columns="query")
    if as_json:
        print_json(table.to_dict("records"))
    else:
        print_rows(cells(table))
