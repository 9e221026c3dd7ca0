"""The commands that export a detector, score images with it, and monitor a folder."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farfield.cli.arguments import (
    AsJson,
    Device,
    NoPictures,
    RunId,
    Scheduler,
    StudyName,
    StudyOrStore,
    TrustCode,
    Verbose,
    WorkerCount,
)
from farfield.cli.printing import print_json, print_rows, say
from farfield.errors import FarfieldError, InputError, pluralise, require_known

if TYPE_CHECKING:
    from farfield.deploy.scoring import Cell, Record, Tally
    from farfield.monitoring.history import Monitoring

log = logging.getLogger(__name__)

ALARM_STATUS = 3
_LATEST = 20  # batches in the printed table, besides the new ones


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


def monitor(
    detector: Annotated[
        Path, Argument(metavar="DIR", help="What `farfield export` wrote.", show_default=False)
    ],
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="It has a subfolder for each batch.", show_default=False)
    ],
    store: Annotated[
        str, Option(metavar="S", help="A folder or an s3:// address, for embeddings and the history.")
    ] = "store",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.html", help="Also write a page.")
    ] = None,
    level: Annotated[float, Option(help="The most often that an ID batch may raise an alarm.")] = 0.01,
    min_share: Annotated[float, Option(help="Raise an alarm only for an OOD share surely above this.")] = 0.0,
    study: Annotated[
        Path | None, Option(metavar="FILE", help="The detector's study, for train images on the page.")
    ] = None,
    name: Annotated[
        str | None, Option(help="What to keep the history under. The default is FOLDER's absolute path.")
    ] = None,
    forget: Annotated[bool, Option("--forget", help="Drop the history, and let gc take its rows.")] = False,
    cron: Annotated[
        str | None, Option(metavar="'M H D M W'", help="Run on this schedule, as a Prefect flow.")
    ] = None,
    timezone: Annotated[str, Option(metavar="ZONE", help="The schedule's time zone.")] = "UTC",
    port: Annotated[
        int, Option(min=1, max=65535, help="The port of Prefect's UI, if farfield starts the server.")
    ] = 4200,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Where the backbone's checkpoint now lies.")
    ] = None,
    trust_code: TrustCode = False,
    no_pictures: NoPictures = False,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score each new batch under FOLDER, and test it for drift. It exits with 3 on a new alarm."""
    from farfield.monitoring.history import count_batches
    from farfield.monitoring.watch import Watch, WatchOptions
    from farfield.steps.core.workers import Compute

    if forget and (cron or output or as_json):
        raise InputError("--forget only drops the history, so leave out --cron, -o and --json.")
    if cron is not None and as_json:
        raise InputError("--cron runs until it is stopped, and prints no JSON. Leave out one of the two.")
    trust_code = trust_code or forget  # forgetting loads no network
    watch = Watch(
        WatchOptions(
            detector,
            folder,
            store,
            output,
            level,
            min_share,
            study,
            name,
            checkpoint,
            trust_code,
            not no_pictures,
        )
    )
    compute = Compute(scheduler, workers, device, verbose=verbose)
    if forget:
        say(
            f"Forgot {count_batches(watch.forget())}. `farfield store gc --embeddings --delete` frees "
            "the rows."
        )
        return
    if cron is not None:
        from farfield.flows.serve import serve_flow

        watch.scan()  # a folder that is missing is refused now, and not at the first run
        where = {"scheduler": scheduler, "workers": workers, "device": device, "verbose": verbose}
        parameters = {**vars(watch.options), **where}
        serve_flow("monitor", watch.deployment_name, cron, timezone, port, parameters, verbose=verbose)
        return

    alarms = []

    def announce(result: "Monitoring") -> None:
        alarms.extend(result.alarms)
        if as_json:
            print_json(result.record())
        else:
            _print_batches(result)

    try:
        watch.check(compute, announce)
    except (FarfieldError, OSError) as error:
        if not alarms:
            raise
        log.error("Error: %s", error)  # the next call would not repeat the alarm, so that sets the status
    if alarms:
        raise Exit(ALARM_STATUS)


def _print_batches(result: "Monitoring") -> None:
    from farfield.monitoring.history import count_batches

    header, *rows = result.rows
    first = len(rows) - _LATEST
    shown = [
        (*row, "new" if batch.new else "")
        for number, (batch, row) in enumerate(zip(result.batches, rows, strict=True))
        if batch.new or number >= first
    ]
    if shown:
        print_rows([(*header, ""), *shown])
        say()
    if hidden := len(rows) - len(shown):
        say(f"--json and -o also have {count_batches(hidden)} from before.")
    new = sum(batch.new for batch in result.batches)
    work = f"Tested {count_batches(new)}, and embedded {pluralise(result.images_embedded, 'image')}."
    expected = f"{result.detector} flags about {result.test.expected_rate:.1%} of ID images."
    say(f"{work if new else 'No batch is new.'} {expected}", prose=True)
    for batch in result.alarms:
        say(f"ALARM in {batch.describe()}", "bold", prose=True)
