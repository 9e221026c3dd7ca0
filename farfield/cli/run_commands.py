"""The commands that plan and do work."""

import logging
import os
from typing import Annotated

from typer import Option

from farfield.cli.arguments import AsJson, Device, Models, Scheduler, StudyFile, Verbose, WorkerCount
from farfield.cli.printing import print_json, print_rows, print_summary, say
from farfield.errors import InputError, RunFailedError, abbreviate, pluralise

log = logging.getLogger(__name__)


def plan(study: StudyFile, model: Models = None, as_json: AsJson = False) -> None:
    """Say what a run would compute, and why. It computes nothing."""
    from farfield.pipeline.causes import explain_plan
    from farfield.pipeline.planning import make_plan
    from farfield.pipeline.survey import take_survey
    from farfield.study import load_study

    survey = take_survey(load_study(study))
    for note in survey.notes:
        log.warning(note)
    lines = explain_plan(survey, make_plan(survey, model or ()))
    if as_json:
        print_json([vars(line) for line in lines])
    elif lines:
        merged: dict[tuple[str, str, str, str], list[str]] = {}
        for line in lines:
            parts = (
                pluralise(len(line.parts), "beta")
                if len(line.parts) > 4 and line.step in ("moments", "fit", "score")
                else abbreviate(line.parts)
            )
            merged.setdefault((line.model or "", line.step, parts, line.why), []).extend(
                filter(None, [line.dataset])
            )
        rows = [
            (name, step + (f" ({parts})" if parts else ""), abbreviate(sets, 3), why)
            for (name, step, parts, why), sets in merged.items()
        ]
        print_rows([("model", "step", "data sets", "why"), *rows])
    elif not survey.faults:
        say(f"Nothing to do: {survey.study.name} is up to date.")
    if survey.faults:
        raise InputError("\n".join(f"The model {name}: {fault}" for name, fault in survey.faults.items()))


def run(
    study: StudyFile,
    model: Models = None,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    sweep_device: Annotated[
        str | None, Option(metavar="cuda|cpu", help="Run the sweep's products through torch.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Compute what is missing, and print the summary."""
    from farfield.flows import launch

    failure = None
    try:
        record = launch.run(
            study,
            models=model or (),
            scheduler=scheduler,
            workers=workers,
            device=device,
            sweep_device=sweep_device,
            verbose=verbose,
        )
    except RunFailedError as error:
        record, failure = error.record, error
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

        print_summary(open_store(study, run=record["run"]))
    if failure:
        raise failure


def fetch(study: StudyFile, model: Models = None) -> None:
    """Download the study's weights and named data sets, so that it then runs offline."""
    from farfield.pipeline.fetching import fetch_all
    from farfield.study import load_study

    for line in fetch_all(load_study(study), model or ()):
        say(line)


def train(
    study: StudyFile,
    model: Annotated[str, Option(metavar="NAME", help="The model to train.", show_default=False)],
    device: Device = "auto",
) -> None:
    """Do one model's training step alone. It also runs under `torchrun -m farfield train`."""
    from farfield.pipeline.steps.training_process import train_alone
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
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    verbose: Verbose = False,
) -> None:
    """Run the study on a schedule, until stopped. Each run reads it afresh."""
    from farfield.flows import serving
    from farfield.flows.launch import checked_compute

    checked_compute(scheduler, workers, device, None)
    serving.serve(
        study,
        cron,
        timezone,
        port,
        {"scheduler": scheduler, "workers": workers, "device": device},
        verbose=verbose,
    )
