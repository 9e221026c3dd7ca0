"""The commands that plan and do work."""

import logging
import os
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from farfield.cli.arguments import (
    AsJson,
    Compile,
    Device,
    Models,
    Scheduler,
    StudyFile,
    SweepDevice,
    Verbose,
    WorkerCount,
)
from farfield.cli.printing import print_json, print_rows, print_summary, say
from farfield.errors import InputError, RunFailedError, pluralise

if TYPE_CHECKING:
    from farfield.flows.state import RunRecord

Reread = Annotated[bool, Option("--reread", help="Read every file again, even if it seems unchanged.")]
log = logging.getLogger(__name__)


def plan(
    study: StudyFile,
    model: Models = None,
    as_json: AsJson = False,
    full: Annotated[
        bool, Option("--full", help="With --json, print one object that also has the data sets and notes.")
    ] = False,
    reread: Reread = False,
) -> None:
    """Say what a run would compute, and why. It computes nothing."""
    from farfield.flows.causes import explain_plan
    from farfield.flows.plan import make_plan
    from farfield.flows.preview import HEADER, plan_rows
    from farfield.flows.takeover import scan_own_inputs
    from farfield.study import load_study

    inputs, _ = scan_own_inputs(load_study(study), reread=reread)
    planned = make_plan(inputs, model or ())
    if not as_json:
        for reading in inputs.readings:
            say(reading.text())
        for name, description in planned.graph.descriptions.items():
            if not model or name in model:
                say(description.text(name))
        say()
    notes = [*inputs.notes, *planned.graph.notes]
    for note in notes:
        log.warning(note)
    lines = explain_plan(inputs, planned)
    if as_json:
        steps = [{name: value for name, value in vars(line).items() if name != "per_beta"} for line in lines]
        datasets = [vars(reading) for reading in inputs.readings]
        print_json({"steps": steps, "datasets": datasets, "notes": notes} if full else steps)
    elif lines:
        print_rows([HEADER, *plan_rows(lines)])
    elif not inputs.faults:
        say(f"Nothing to do: {inputs.study.name} is up to date.")
    if inputs.faults:
        raise InputError("\n".join(f"The model {name}: {fault}" for name, fault in inputs.faults.items()))


def run(
    study: StudyFile,
    model: Models = None,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    sweep_device: SweepDevice = None,
    compile: Compile = False,
    engine: Annotated[
        str, Option(metavar="prefect|local", help="`local` starts no Prefect server.")
    ] = "prefect",
    as_json: AsJson = False,
    verbose: Verbose = False,
    reread: Reread = False,
) -> None:
    """Compute what is missing, and print the summary."""
    from farfield.flows.run import run as run_study

    failure = None
    try:
        record = run_study(
            study,
            models=model or (),
            engine=engine,
            scheduler=scheduler,
            workers=workers,
            device=device,
            sweep_device=sweep_device,
            compile=compile,
            reread=reread,
            verbose=verbose,
        )
    except RunFailedError as error:
        record, failure = cast("RunRecord", error.record), error
    if record["computed"]:
        log.info(
            "Computed %s, and embedded %s.",
            pluralise(len(record["computed"]), "step"),
            pluralise(record["images_embedded"], "image"),
        )
    elif not failure:
        log.info("Nothing to compute.")
    if as_json:
        print_json(record)
    else:
        from farfield.query import open_store

        print_summary(open_store(study, run=record["run"]), brief=True)
    if failure:
        raise failure


def fetch(study: StudyFile, model: Models = None) -> None:
    """Download the study's weights and named data sets, so that it then runs offline."""
    from farfield.flows.fetch import fetch_all
    from farfield.study import load_study

    for line in fetch_all(load_study(study), model or ()):
        say(line)


def train(
    study: StudyFile,
    model: Annotated[str, Option(metavar="NAME", help="The model to train.", show_default=False)],
    device: Device = "auto",
) -> None:
    """Do one model's training step alone. It also runs under `torchrun -m farfield train`."""
    from farfield.flows.train import train_alone
    from farfield.study import load_study

    train_alone(load_study(study), model, device)
    if os.environ.get("RANK", "0") == "0":
        say(f"{model} is trained. `farfield run` embeds with it and evaluates it.")


def serve(
    study: StudyFile,
    cron: Annotated[
        str, Option(metavar="'M H D M W'", help="When to run, such as '0 2 * * *'.", show_default=False)
    ],
    timezone: Annotated[str, Option(metavar="ZONE", help="The schedule's time zone.")] = "UTC",
    port: Annotated[
        int, Option(min=1, max=65535, help="The port of Prefect's UI, if farfield starts the server.")
    ] = 4200,
    model: Models = None,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    sweep_device: SweepDevice = None,
    compile: Compile = False,
    verbose: Verbose = False,
    reread: Reread = False,
) -> None:
    """Run the study on a schedule, until stopped. Each run reads it afresh."""
    from farfield.flows.serve import serve as serve_study
    from farfield.steps.core.workers import Compute

    options = vars(Compute(scheduler, workers, device, sweep_device, compile))
    parameters = {"models": model, **options, "verbose": verbose, "reread": reread}
    serve_study(study, cron, timezone, port, parameters, verbose=verbose)
