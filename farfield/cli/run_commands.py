"""The commands that plan and do work."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farfield.cli.arguments import (
    AsJson,
    Compile,
    Device,
    Models,
    Port,
    Scheduler,
    StudyFile,
    SweepDevice,
    Timezone,
    Verbose,
    WorkerCount,
)
from farfield.cli.printing import print_json, print_rows, print_summary, say
from farfield.errors import InputError, pluralise, require_known

log = logging.getLogger(__name__)


Reread = Annotated[bool, Option("--reread", help="Read every file again, even if it seems unchanged.")]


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
    from farfield.flows.plan import HEADER, plan_rows
    from farfield.flows.plan import plan as plan_study

    planned = plan_study(study, models=model or (), reread=reread)
    if not as_json:
        for reading in planned.datasets:
            say(reading.text())
        for name, description in planned.models.items():
            say(description.text(name))
        say()
    notes = [note for note in planned.notes if note not in planned.errors]
    for note in notes:
        log.warning(note)
    if as_json:
        steps = [
            {name: value for name, value in vars(line).items() if name != "per_beta"}
            for line in planned.steps
        ]
        datasets = [vars(reading) for reading in planned.datasets]
        print_json({"steps": steps, "datasets": datasets, "notes": notes} if full else steps)
    elif planned.steps:
        print_rows([HEADER, *plan_rows(planned.steps)])
    elif not planned.errors:
        say(f"Nothing to do: {planned.study} is up to date.")
    if planned.errors:
        raise InputError("\n".join(planned.errors))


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
    from farfield.flows.study import run_study
    from farfield.steps.core.workers import Compute

    require_known("engine", engine, ("prefect", "local"))
    compute = Compute(scheduler, workers, device, sweep_device, compile, engine, verbose)
    finished = run_study(study, compute, model or (), reread=reread)
    record = finished.record()
    if record["computed"]:
        log.info(
            "Computed %s, and embedded %s.",
            pluralise(len(record["computed"]), "step"),
            pluralise(record["images_embedded"], "image"),
        )
    elif not record["failed"]:
        log.info("Nothing to compute.")
    if as_json:
        print_json(record)
    else:
        from farfield.query import open_store

        print_summary(open_store(study, run=record["run"]), brief=True)
    finished.raise_failures()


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
    from farfield.flows.study import train_alone

    train_alone(study, model, device)
    if os.environ.get("RANK", "0") == "0":
        say(f"{model} is trained. `farfield run` embeds with it and evaluates it.")


def serve(
    study: StudyFile,
    cron: Annotated[
        str, Option(metavar="'M H D M W'", help="When to run, such as '0 2 * * *'.", show_default=False)
    ],
    timezone: Timezone = "UTC",
    port: Port = 4200,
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

    compute = Compute(scheduler, workers, device, sweep_device, compile, verbose=verbose)
    parameters = {"models": model, **vars(compute), "reread": reread}
    del parameters["engine"]  # a schedule always runs on Prefect
    serve_study(study, cron, timezone, port, parameters, verbose=verbose)


def embed(
    data: Annotated[
        str,
        Argument(metavar="DATA", help="A folder or another data set, or a study's entry for one as YAML."),
    ],
    model: Annotated[
        str,
        Option(
            metavar="M", help="A timm name, hf:NAME, or a study's model entry as YAML.", show_default=False
        ),
    ],
    store: Annotated[str, Option(metavar="S", help="A folder or an s3:// address.")] = "store",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Also write .parquet, .npy or .zarr.")
    ] = None,
    thumbnails: Annotated[
        bool, Option("--thumbnails", help="Add a small picture of each image to the Parquet file.")
    ] = False,
    forget: Annotated[bool, Option("--forget", help="Embed nothing, and let gc take these rows.")] = False,
    on_error: Annotated[
        str | None, Option(metavar="fail|skip", help="What to do with an image that cannot be decoded.")
    ] = None,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Cache the features of any data set, labelled or not. Only new images are embedded."""
    from farfield.flows import embed as flow
    from farfield.steps.core.workers import Compute

    request = flow.EmbedRequest.parse(data, model, store, on_error)
    if thumbnails and not output:
        raise InputError("--thumbnails go into a Parquet file, so add -o NAME.parquet.")
    if forget:
        if output:
            raise InputError("--forget writes no features, so leave out -o.")
        flow.forget(request)
        if as_json:
            print_json(
                {"data": request.path, "model": request.model_text, "images_embedded": 0, "forgotten": True}
            )
        else:
            say(
                "Forgotten. `farfield store gc --embeddings --delete` removes the rows, unless a run "
                "needs them."
            )
        return

    destinations = []
    if output:
        from farfield.query.feature_files import feature_destinations, write_features
        from farfield.writing import input_paths

        destinations = feature_destinations(output, input_paths(request), thumbnails=thumbnails)
    cached = flow.cache_features(request, Compute(scheduler, workers, device, verbose=verbose))
    if destinations:
        write_features(cached.features(), destinations, cached.images.listing if thumbnails else None)
    files = [str(destination.path) for destination in destinations]
    embedding = cached.embedding
    if as_json:
        print_json(
            {
                "data": request.path,
                "model": request.model_text,
                "images": embedding.rows,
                "width": embedding.width,
                "images_embedded": cached.images_embedded,
                "zarr": embedding.zarr,
                "files": files,
                "left_out": cached.reading.left_out,
                "notes": cached.notes,
            }
        )
        return
    embedded, rows = pluralise(cached.images_embedded, "image"), pluralise(embedding.rows, "row")
    say(f"Embedded {embedded}. {rows} of width {embedding.width:,} are in {embedding.zarr}")
    if files:
        say(f"Wrote {' and '.join(files)}.")
