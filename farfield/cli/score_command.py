"""`farfield score`: verdicts from an exported detector."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from farfield.cli.arguments import AsJson, Device, TrustCode
from farfield.cli.printing import print_json, print_rows, say
from farfield.errors import pluralise, require_known

if TYPE_CHECKING:
    from farfield.deploy.row_files import Cell, Record
    from farfield.deploy.scoring_job import Tally

_VERDICTS: dict["Cell", str] = {True: "OOD", False: "in", None: "error"}


def score(
    detector: Annotated[
        Path, Argument(metavar="DIR", help="What `farfield export` wrote.", show_default=False)
    ],
    images: Annotated[
        list[str],
        Argument(
            metavar="IMAGES...",
            help="Image files, folders or other data sets, or a study's entries for them as YAML.",
            show_default=False,
        ),
    ],
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Where the backbone's checkpoint now lies.")
    ] = None,
    device: Device = "auto",
    as_json: AsJson = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Stream into .parquet, .csv or .jsonl. It resumes."),
    ] = None,
    on_error: Annotated[
        str, Option(metavar="fail|skip", help="With skip, an unreadable image gets a row with its error.")
    ] = "fail",
    against: Annotated[
        Path | None, Option(metavar="OTHER", help="List the images on which that export disagrees.")
    ] = None,
    other_checkpoint: Annotated[Path | None, Option(metavar="FILE", help="--checkpoint for OTHER.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Say of each image whether it is out of distribution."""
    from farfield.deploy import load_detector
    from farfield.deploy.image_sets import entry_paths
    from farfield.deploy.row_files import for_json, verdict_destination
    from farfield.deploy.scoring_job import ScoringJob
    from farfield.writing import input_paths

    require_known("--on-error mode", on_error, ["fail", "skip"])
    destination = None
    if output:
        destination = verdict_destination(
            output, entry_paths(images) + input_paths(checkpoint, other_checkpoint)
        )
    exports = [(detector, checkpoint), (against, other_checkpoint)]
    detectors = [
        load_detector(folder, checkpoint=weights, device=device, trust_code=trust_code)
        for folder, weights in exports
        if folder
    ]
    job = ScoringJob(detectors, images, skips=on_error == "skip")
    if destination:
        job.write(destination)
        if as_json:
            counts = list(vars(job.tally).items())
            print_json({"file": str(output), **dict(counts if against else counts[:3])})
        else:
            say(f"Wrote {output}. {_summary(job.tally, detector, against)}")
    elif as_json:
        print_json([for_json(record) for record in job.records()])
    elif against:
        _print_changes(list(job.records()), detector, against)
        say(_summary(job.tally, detector, against))
    else:
        _print_verdicts(list(job.records()))


def _summary(tally: "Tally", detector: Path, other: Path | None) -> str:
    scored = pluralise(tally.images - tally.unreadable, "image")
    unread = f" {tally.unreadable:,} more could not be read." if tally.unreadable else ""
    if other is None:
        return f"Flagged {tally.flagged:,} of {scored} as OOD.{unread}"
    return (
        f"The verdicts differ on {tally.flagged_only_here + tally.flagged_only_by_other:,} of {scored}: "
        f"only {detector} flags {tally.flagged_only_here:,}, and only {other} flags "
        f"{tally.flagged_only_by_other:,}. The nearest class differs on "
        f"{tally.nearest_class_differs:,}.{unread}"
    )


def _print_verdicts(records: Sequence["Record"]) -> None:
    rows = [["path", "verdict", "score", "p-value", "nearest class", "error"]]
    rows += [
        [
            _text(record["path"]),
            _VERDICTS[record["is_ood"]],
            _text(record["score"], ".5g"),
            _text(record["p_value"], ".3f"),
            _text(record["nearest_class"]),
            _text(record["error"]),
        ]
        for record in records
    ]
    print_rows(rows if any(record["error"] for record in records) else [row[:-1] for row in rows])


def _print_changes(records: Sequence["Record"], detector: Path, other: Path) -> None:
    rows = [["path", str(detector), "p-value", str(other), "p-value"]]
    rows += [
        [
            _text(record["path"]),
            _VERDICTS[record["is_ood"]],
            _text(record["p_value"], ".3f"),
            _VERDICTS[record["other_is_ood"]],
            _text(record["other_p_value"], ".3f"),
        ]
        for record in records
    ]
    if records:
        print_rows(rows)


def _text(cell: "Cell", form: str = "") -> str:
    return "" if cell is None else format(cell, form)
