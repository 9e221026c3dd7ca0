"""`farfield monitor`: testing batches of new images for drift."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farfield._utils.hashing import JsonObject
from farfield.cli.arguments import AsJson, Device, NoPictures, Scheduler, TrustCode, Verbose, WorkerCount
from farfield.cli.printing import print_json, print_rows, say
from farfield.errors import FarfieldError, InputError, pluralise

if TYPE_CHECKING:
    from farfield.monitoring.history import Monitoring

ALARM_STATUS = 3
_LATEST = 20  # batches in the printed table, besides the new ones

log = logging.getLogger(__name__)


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
    from farfield.flows.local import run_locally
    from farfield.monitoring.history import count_batches
    from farfield.monitoring.watch import Watch, raise_failures
    from farfield.steps.core.workers import Compute

    if forget and (cron or output or as_json):
        raise InputError("--forget only drops the history, so leave out --cron, -o and --json.")
    if cron is not None and as_json:
        raise InputError("--cron runs until it is stopped, and prints no JSON. Leave out one of the two.")
    trust_code = trust_code or forget  # forgetting loads no network
    watch = Watch.open(detector, folder, store, output, level, min_share, study, name, checkpoint, trust_code)
    compute = Compute(scheduler, workers, device)
    if forget:
        say(
            f"Forgot {count_batches(watch.forget())}. `farfield store gc --embeddings --delete` frees "
            "the rows."
        )
        return
    if cron is not None:
        from farfield.flows.serve import serve_flow

        watch.scan()  # a folder that is missing is refused now, and not at the first run
        parameters: JsonObject = {
            "detector": str(watch.export),
            "folder": str(watch.folder),
            "store": watch.history.store.location,
            "page": str(watch.page.path) if watch.page else None,
            "level": level,
            "min_share": min_share,
            "study": str(watch.study) if watch.study else None,
            "name": name,
            "checkpoint": str(checkpoint.absolute()) if checkpoint else None,
            "trust_code": trust_code,
            "pictures": not no_pictures,
            "scheduler": scheduler,
            "workers": workers,
            "device": device,
            "verbose": verbose,
        }
        serve_flow("monitor", watch.deployment_name, cron, timezone, port, parameters, verbose=verbose)
        return

    result, scanned = watch.check(lambda state: run_locally(state, compute, verbose=verbose))
    if as_json:
        print_json(result.record())
    else:
        _print_batches(result)
    try:
        watch.write_page(result, scanned, pictures=not no_pictures)
        raise_failures(result)
    except (FarfieldError, OSError) as error:
        if not result.alarms:
            raise
        log.error("Error: %s", error)  # the next call would not repeat the alarm, so that sets the status
    if result.alarms:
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
