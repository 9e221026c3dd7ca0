"""The commands that export a detector, and score images with it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from farfield.cli.arguments import (
    AsJson,
    Device,
    RunId,
    StudyName,
    StudyOrStore,
    TrustCode,
)
from farfield.cli.printing import print_json, print_rows, say
from farfield.errors import pluralise, require_known

if TYPE_CHECKING:
    from farfield.deploy.scoring import Cell, Record, Tally


def export(
    source: StudyOrStore,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new folder.")] = Path("detector"),
    model: Annotated[
        str | None, Option(metavar="NAME", help="What is left out is chosen as for the recommendation.")
    ] = None,
    detector: Annotated[str | None, Option(metavar="NAME", help="md, rmd, mmd or a rival.")] = None,
    beta: Annotated[float | None, Option(help="One of the study's betas.")] = None,
    accept: Annotated[float, Option(help="The share of in-distribution images to accept.")] = 0.95,
    confidence: Annotated[
        float | None, Option(help="Accept that share with this confidence, such as 0.95, not on average.")
    ] = None,
    weights: Annotated[bool, Option("--weights", help="Include the backbone's weights.")] = False,
    onnx: Annotated[bool, Option("--onnx", help="Also write detector.onnx, which needs no torch.")] = False,
    study: StudyName = None,
    run: RunId = None,
) -> None:
    """Write a fitted detector with its threshold, for `farfield score`."""
    from farfield.deploy import export as export_detector
    from farfield.query import open_store

    written = export_detector(
        open_store(source, study, run),
        output,
        model=model,
        detector=detector,
        beta=beta,
        accept=accept,
        weights=weights,
        confidence=confidence,
        onnx=onnx,
    )
    say(f"Wrote {output}: {written.describe()}")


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
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers score the images.")
    ] = None,
) -> None:
    """Say of each image whether it is out of distribution."""
    from farfield.deploy import load_detector
    from farfield.deploy.scoring import ScoringJob, verdict_destination
    from farfield.study.entries import datasets_among
    from farfield.writing import input_paths
    from farfield.writing.tables import for_json

    require_known("--on-error mode", on_error, ["fail", "skip"])
    destination = None
    if output:
        destination = verdict_destination(
            output, input_paths(*datasets_among(images), checkpoint, other_checkpoint)
        )
    exports = [(detector, checkpoint), (against, other_checkpoint)]
    detectors = [
        load_detector(
            folder, checkpoint=weights, device="cpu" if scheduler else device, trust_code=trust_code
        )
        for folder, weights in exports
        if folder
    ]
    job = ScoringJob(detectors, images, skips=on_error == "skip")
    cluster: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if scheduler:
        from farfield.flows.score import on_cluster
        from farfield.steps.core.workers import Compute

        cluster = on_cluster(job, Compute(scheduler, device=device))
    with cluster:
        if destination:
            job.write(destination)
        records = [] if destination else list(job.records())
    if destination and as_json:
        counts = list(vars(job.tally).items())
        print_json({"file": str(output), **dict(counts if against else counts[:3])})
    elif destination:
        say(f"Wrote {output}. {_summary(job.tally, detector, against)}")
    elif as_json:
        print_json([for_json(record) for record in records])
    elif against:
        _print_changes(records, detector, against)
        say(_summary(job.tally, detector, against))
    else:
        _print_verdicts(records)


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
