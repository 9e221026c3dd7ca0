"""`farfield store`: listing, verifying and collecting."""

import re
from datetime import timedelta
from typing import Annotated

import typer
from typer import Option

from farfield.cli.arguments import AsJson, StudyOrStore
from farfield.cli.printing import print_json, say, size
from farfield.errors import DamagedArtifactError, InputError, pluralise

app = typer.Typer(help="Look after a store.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def ls(
    source: StudyOrStore,
    as_json: AsJson = False,
    all_runs: Annotated[bool, Option("--all-runs", help="List every run, not only the latest ten.")] = False,
) -> None:
    """Show where the bytes are, by model and kind, and what gc would free. With --json, every artifact."""
    from farfield.cli.store_listing import list_artifacts, print_usage
    from farfield.query.results import locate
    from farfield.storage.upkeep.inventory import take_usage

    store, _ = locate(source)
    if as_json:
        print_json(list_artifacts(store))
    else:
        print_usage(take_usage(store), all_runs=all_runs)


@app.command()
def verify(
    source: StudyOrStore,
    repair: Annotated[
        bool, Option("--repair", help="Set damaged parts aside, for the next run to compute again.")
    ] = False,
) -> None:
    """Check every checksum."""
    from farfield.query.results import locate
    from farfield.storage.upkeep.verify import verify as verify_store

    verdict = verify_store(locate(source)[0], repair=repair)
    for item in verdict.damage:
        say(f"{'set aside' if repair else 'damaged'}: {item.path}")
    summary = verdict.summary
    if verdict.damage and not repair:
        raise DamagedArtifactError(f"{summary} Add --repair to set them aside.")
    say(f"{summary} `farfield run` computes what was set aside." if verdict.damage else summary)


@app.command()
def gc(
    source: StudyOrStore,
    delete: Annotated[
        bool, Option("--delete", help="Remove the garbage. Without this, only show it.")
    ] = False,
    embeddings: Annotated[
        bool, Option("--embeddings", help="Unused embeddings and trained networks too.")
    ] = False,
    drop: Annotated[list[str] | None, Option(metavar="RUN", help="Drop this run. May be repeated.")] = None,
    older_than: Annotated[
        str | None,
        Option(
            metavar="30d",
            help="Drop runs older than this (s, m, h, d or w), except current and last good ones.",
        ),
    ] = None,
) -> None:
    """Remove what no kept run needs. What `farfield embed` cached stays until it is forgotten."""
    from farfield.query.results import locate
    from farfield.storage.upkeep.gc import collect

    garbage = collect(
        locate(source)[0], delete=delete, embeddings=embeddings, drop=drop or (), older_than=_age(older_than)
    )
    say(
        f"{'Removed' if delete else 'Would remove'} {pluralise(len(garbage.runs), 'run')}, "
        f"{pluralise(len(garbage.artifacts), 'artifact')} and "
        f"{pluralise(len(garbage.leftovers), 'leftover file')}: {size(garbage.size)}."
    )
    for run in garbage.runs:
        say(f"  run {run.id} of {run.study}")
    if garbage.spared:
        spared = size(sum(stored.size for stored in garbage.spared))
        say(f"Unused embeddings and trained networks take {spared}. They go only with --embeddings.")
    if not delete:
        say("Nothing was changed. Add --delete to remove it.")


def _age(text: str | None) -> timedelta | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text)):
        raise InputError(f"--older-than takes a number and a unit, such as 12h or 30d, not {text!r}.")
    return timedelta(
        seconds=float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[match[2]]
    )
