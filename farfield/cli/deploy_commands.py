"""The commands that export a detector, and score images with it."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from farfield.cli.arguments import (
    AsJson,
    Checkpoint,
    Device,
    ExportFolder,
    RunId,
    StudyName,
    StudyOrStore,
    TrustCode,
)
from farfield.cli.printing import print_json, print_rows, say
from farfield.errors import InputError, pluralise, require_known

if TYPE_CHECKING:
    from farfield.deploy.scoring import Cell, Record, ScoredImage, Tally
    from farfield.steps.core.workers import Compute
    from farfield.writing import Destination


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
    detector: ExportFolder,
    images: Annotated[
        list[str],
        Argument(
            metavar="IMAGES...",
            help="Image files, folders or other data sets, or a study's entries for them as YAML.",
            show_default=False,
        ),
    ],
    checkpoint: Checkpoint = None,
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
    study: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="With --against: compare on a monitored folder, less this study's reviewed images.",
        ),
    ] = None,
    name: Annotated[str | None, Option(help="With --study: the --name that `monitor` was given.")] = None,
    trust_code: TrustCode = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers score the images.")
    ] = None,
) -> None:
    """Say of each image whether it is out of distribution."""
    from farfield.deploy.scoring import verdict_destination
    from farfield.steps.core.workers import Compute
    from farfield.study.entries import datasets_among
    from farfield.writing import input_paths
    from farfield.writing.tables import for_json

    require_known("--on-error mode", on_error, ["fail", "skip"])
    if (study and not (against and len(images) == 1)) or (name and not study):
        raise InputError("--study needs --against and one monitored folder, and --name needs --study.")
    destination = None
    if output:
        destination = verdict_destination(
            output, input_paths(*datasets_among(images), checkpoint, other_checkpoint)
        )
    exports = [(detector, checkpoint), *([(against, other_checkpoint)] if against else [])]
    compute = Compute(scheduler, device=device)
    batches = {}
    if study:
        from farfield.monitoring.comparison import monitored_pairs

        batches = monitored_pairs(exports, images[0], study, compute, name=name, trust_code=trust_code)
        tally, records = _compare_pairs(itertools.chain(*batches.values()), destination)
    else:
        tally, records = _score_images(
            exports, images, destination, compute, skips=on_error == "skip", trust_code=trust_code
        )
    if destination and as_json:
        counts = list(vars(tally).items())
        print_json({"file": str(output), **dict(counts if against else counts[:3])})
    elif destination:
        say(f"Wrote {output}. {_summary(tally, detector, against)}")
    elif as_json:
        print_json([for_json(record) for record in records])
    elif against:
        _print_changes(records, detector, against)
        say(_summary(tally, detector, against))
    else:
        _print_verdicts(records)
    if batches and not as_json:
        say()
        _print_flags_by_batch(batches, detector, against)


def _print_flags_by_batch(
    batches: "Mapping[str, Sequence[tuple[ScoredImage, ScoredImage]]]", detector: Path, other: Path | None
) -> None:
    rows = [["batch", "images", f"flagged by {other}", f"flagged by {detector}"]]
    for name, pairs in batches.items():
        flagged = (sum(bool(pair[side].is_ood) for pair in pairs) for side in (1, 0))
        rows.append([name, *(f"{count:,}" for count in (len(pairs), *flagged))])
    print_rows(rows)


def _score_images(
    exports: Sequence[tuple[Path, Path | None]],
    images: Sequence[str],
    destination: "Destination | None",
    compute: "Compute",
    *,
    skips: bool,
    trust_code: bool,
) -> "tuple[Tally, list[Record]]":
    """Score the images into the destination, or without one into the list that is returned."""
    from farfield.deploy import load_detector
    from farfield.deploy.scoring import ScoringJob

    device = "cpu" if compute.scheduler else compute.device
    detectors = [
        load_detector(folder, checkpoint=weights, device=device, trust_code=trust_code)
        for folder, weights in exports
    ]
    job = ScoringJob(detectors, images, skips=skips)
    with contextlib.ExitStack() as stack:
        if compute.scheduler:
            from farfield.flows.score import on_cluster

            stack.enter_context(on_cluster(job, compute))
        if destination:
            job.write(destination)
        return job.tally, [] if destination else list(job.records())


def _compare_pairs(
    pairs: "Iterable[tuple[ScoredImage, ScoredImage]]", destination: "Destination | None"
) -> "tuple[Tally, list[Record]]":
    from farfield.deploy.scoring import COMPARED_COLUMNS, Tally, tallied, write_records

    tally = Tally()
    records = list(tallied(pairs, tally, compares=True))
    if destination:
        write_records(destination, COMPARED_COLUMNS, iter(records))
    return tally, records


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
