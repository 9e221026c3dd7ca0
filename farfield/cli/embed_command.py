"""`farfield embed`: cached features without a study."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farfield.cli.arguments import AsJson, Device, Scheduler, Verbose, WorkerCount
from farfield.cli.printing import print_json, say
from farfield.errors import InputError, pluralise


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
    from farfield.flows.embed import load_single_set
    from farfield.steps.core.workers import Compute

    single = load_single_set(data, model, store, on_error)
    if forget:
        if output:
            raise InputError("--forget writes no features, so leave out -o.")
        flow.forget(single)
        if as_json:
            print_json(
                {"data": single.path, "model": single.model_text, "images_embedded": 0, "forgotten": True}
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

        destinations = feature_destinations(output, input_paths(single))
    cached = flow.cache_features(single, Compute(scheduler, workers, device), verbose=verbose)
    if destinations:
        write_features(cached.features(), destinations)
    files = [str(destination.path) for destination in destinations]
    embedding = cached.embedding
    if as_json:
        print_json(
            {
                "data": single.path,
                "model": single.model_text,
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
