"""The command that audits a data set."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farfield.cli.arguments import AsJson, Device, NoPictures, Scheduler, Verbose, WorkerCount
from farfield.cli.printing import print_json, print_rows, say


def audit(
    data: Annotated[
        str,
        Argument(
            metavar="STUDY_OR_DATA", help="A study file, a data set as for `embed`, or a file of embeddings."
        ),
    ],
    model: Annotated[
        str | None, Option(metavar="M", help="One of the study's models. For images, a model as for `embed`.")
    ] = None,
    store: Annotated[
        str | None, Option(metavar="S", help="For one data set: a folder or an s3:// address.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A page (.html), or the flagged rows (.csv, .jsonl, .parquet).",
        ),
    ] = None,
    no_pictures: NoPictures = False,
    on_error: Annotated[
        str | None,
        Option(metavar="fail|skip", help="For one data set: what to do with an undecodable image."),
    ] = None,
    scheduler: Scheduler = None,
    workers: WorkerCount = None,
    device: Device = "auto",
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Find wrong labels, near duplicates, leaks into val, and outliers."""
    from farfield.flows.audit import AuditOptions, run_audit
    from farfield.steps.core.workers import Compute

    options = AuditOptions(data, model, store, output, not no_pictures, on_error)
    found = run_audit(options, Compute(scheduler, workers, device, verbose=verbose))
    if as_json:
        counts = {name: row.dropna().astype(int).to_dict() for name, row in found.counts().iterrows()}
        print_json(
            {"model": found.model, "counts": counts, "agreement": found.agreement, "notes": found.notes}
        )
        return
    print_rows(found.count_cells())
    if found.trust:
        say(found.trust, prose=True)
    say(f"Wrote {output}." if output else "To see them, add -o audit.html or -o audit.csv.")
