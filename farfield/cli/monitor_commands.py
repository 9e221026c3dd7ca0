"""The commands that monitor a folder, and explain its alarms."""

import logging
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farfield.cli.arguments import (
    AsJson,
    Checkpoint,
    Device,
    ExportFolder,
    NoPictures,
    Port,
    Scheduler,
    Timezone,
    TrustCode,
    Verbose,
    WorkerCount,
)
from farfield.cli.printing import print_json, print_rows, say
from farfield.errors import FarfieldError, InputError, pluralise

if TYPE_CHECKING:
    from farfield.monitoring.history import History
    from farfield.monitoring.result import Monitoring

log = logging.getLogger(__name__)

ALARM_STATUS = 3
_LATEST = 20  # batches in the printed table, besides the new ones

WatchedFolder = Annotated[
    Path,
    Argument(metavar="FOLDER", help="It has a subfolder or an archive for each batch.", show_default=False),
]
HistoryStore = Annotated[
    str, Option(metavar="S", help="A folder or an s3:// address, for embeddings and the history.")
]
PageFile = Annotated[Path | None, Option("--output", "-o", metavar="FILE.html", help="Also write a page.")]
Level = Annotated[float, Option(help="The most often that an ID batch may raise an alarm.")]
HistoryName = Annotated[
    str | None, Option(help="What the history is kept under. The default is FOLDER's absolute path.")
]


def monitor(
    detector: ExportFolder,
    folder: WatchedFolder,
    store: HistoryStore = "store",
    output: PageFile = None,
    level: Level = 0.01,
    min_share: Annotated[float, Option(help="Raise an alarm only for an OOD share surely above this.")] = 0.0,
    study: Annotated[
        Path | None, Option(metavar="FILE", help="The detector's study, for train images on the page.")
    ] = None,
    name: HistoryName = None,
    histories: Annotated[bool, Option("--histories", help="List each export's history of FOLDER.")] = False,
    forget: Annotated[
        bool, Option("--forget", help="Drop the history of DIR and of its earlier exports, for gc to take.")
    ] = False,
    forget_history: Annotated[
        str | None, Option(metavar="ID", help="Drop one history that --histories lists.")
    ] = None,
    cron: Annotated[
        str | None, Option(metavar="'M H D M W'", help="Run on this schedule, as a Prefect flow.")
    ] = None,
    timezone: Timezone = "UTC",
    port: Port = 4200,
    checkpoint: Checkpoint = None,
    trust_code: TrustCode = False,
    no_pictures: NoPictures = False,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score each new batch under FOLDER, and test it for drift. It exits with 3 on an alarm."""
    from farfield.monitoring.result import count_batches
    from farfield.monitoring.watch import Watch, WatchOptions
    from farfield.steps.core.workers import Compute

    forget = forget or bool(forget_history)
    if (forget or histories) and (cron or output or as_json):
        raise InputError("--forget and --histories test nothing, so leave out --cron, -o and --json.")
    if cron is not None and as_json:
        raise InputError("--cron runs until it is stopped, and prints no JSON. Leave out one of the two.")
    trust_code = trust_code or forget or histories  # these load no network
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
        forgotten = count_batches(watch.forget(forget_history))
        say(f"Forgot {forgotten}. `farfield store gc --embeddings --delete` frees the rows.")
    if forget or histories:
        _print_histories(watch.history, even_if_none=histories)
        return
    if cron is not None:
        from farfield.flows.serve import serve_flow

        watch.scan()  # a folder that is missing is refused now, and not at the first run
        where = {"scheduler": scheduler, "workers": workers, "device": device, "verbose": verbose}
        parameters = {**vars(watch.options), **where}
        serve_flow("monitor", watch.deployment_name, cron, timezone, port, parameters, verbose=verbose)
        return

    results = []

    def announce(result: "Monitoring") -> None:
        if as_json:
            print_json(result.record())
        else:
            _print_batches(result)
            options = [
                "--store",
                store,
                *(["--name", name] if name else []),
                *(["--trust-code"] if trust_code else []),
            ]
            _print_alarms(result, ["farfield", "explain", str(detector), str(folder), *options])
        sys.stdout.flush()
        results.append(result)

    try:
        watch.check(compute, announce)
    except (FarfieldError, OSError) as error:
        if not (results and results[0].alarms):
            raise
        log.error("Error: %s", error)  # the alarm sets the status
    if results[0].alarms:
        try:
            results[0].mark_reported()  # last of all, so that a call which is stopped has reported nothing
        except FarfieldError as error:
            log.error("Error: %s The next call raises these alarms again.", error)
        raise Exit(ALARM_STATUS)


def _print_histories(own: "History", *, even_if_none: bool) -> None:
    rows = [
        (history.detector[:8], history.state().title, f"{count:,}", "this export" if history == own else "")
        for history, count in own.of_all_exports().items()
    ]
    if rows:
        print_rows([("ID", "detector", "batches", ""), *rows])
        say("--forget-history ID drops one of these.")
    elif even_if_none:
        say(f"{own.store.location} has no history of {own.name}.")


def _print_batches(result: "Monitoring") -> None:
    from farfield.monitoring.result import count_batches

    header, *rows = result.rows
    first = len(rows) - _LATEST
    shown = [
        (*row, "new" if batch.new else "")
        for number, (batch, row) in enumerate(zip(result.batches, rows, strict=True))
        if batch.new or number >= first
    ]
    if shown:
        print_rows([(*header, "in this call"), *shown])
        say()
    if hidden := len(rows) - len(shown):
        say(f"--json and -o also have {count_batches(hidden)} from before.")
    new = sum(batch.new for batch in result.batches)
    work = f"Tested {count_batches(new)}, and embedded {pluralise(result.images_embedded, 'image')}."
    expected = f"{result.detector} flags about {result.test.expected_rate:.1%} of ID images."
    expected += " The p-value and the OOD share come from the count of flags alone." if shown else ""
    say(f"{work if new else 'No batch is new.'} {expected}", prose=True)


def _print_alarms(result: "Monitoring", explain_command: list[str]) -> None:
    """Print the unreported alarms, event by event, with what to do."""
    raised = {batch.batch: batch for batch in result.alarms}
    for event in reversed(result.events() if raised else []):
        if batches := [raised[name] for name in event.batches if name in raised]:
            say()
            for batch in batches:
                say(f"ALARM in {batch.describe()}", "bold", prose=True)
            say(f"{event.change} {event.advice}".strip(), prose=True)
    if any(batch.flagged for batch in result.alarms):
        say(f"To see what changed: {shlex.join([*explain_command, '-o', 'explain.html'])}")


def explain(
    detector: ExportFolder,
    folder: WatchedFolder,
    store: HistoryStore = "store",
    since: Annotated[
        str | None,
        Option(metavar="BATCH", help="The first batch. The default is where the last alarms began."),
    ] = None,
    output: PageFile = None,
    level: Level = 0.01,
    name: HistoryName = None,
    trust_code: TrustCode = False,
    no_pictures: NoPictures = False,
    as_json: AsJson = False,
) -> None:
    """Group the unusual images of monitored batches, and say what changed. It embeds nothing."""
    from farfield.monitoring.explanation import explain as explain_batches

    result = explain_batches(
        detector,
        folder,
        store,
        since=since,
        page=output,
        level=level,
        name=name,
        trust_code=trust_code,
        pictures=not no_pictures,
    )
    if as_json:
        print_json(result.record())
        return
    say(f"{result.headline}.", "bold", prose=True)
    say(result.appearance, prose=True)
    rows = [
        (
            str(item.group),
            f"{item.images:,}",
            f"{item.flagged:,}",
            item.first_batch,
            item.nearest_class or "",
            item.text,
        )
        for item in result.summary
    ]
    if rows:
        say()
        print_rows([("group", "images", "flagged", "first batch", "nearest class", ""), *rows])
    say(f"\nWrote {output}." if output else "\nAdd -o explain.html to see the images.")
