"""`farfield store`: listing, verifying and collecting."""

import re
from collections import defaultdict
from datetime import timedelta
from typing import Annotated

import typer
from typer import Option

from farfield.cli.arguments import AsJson, StudyOrStore
from farfield.cli.printing import print_json, print_rows, say, size
from farfield.errors import DamagedArtifactError, InputError, abbreviate, pluralise

app = typer.Typer(help="Look after a store.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def ls(source: StudyOrStore, as_json: AsJson = False) -> None:
    """Show what the store holds, how large it is, and what uses it. With --json, every artifact apart."""
    from farfield.query.results import locate
    from farfield.storage.catalog import current_runs, list_runs
    from farfield.storage.inventory import take_inventory

    store, _ = locate(source)
    runs = list_runs(store)
    latest, inventory = current_runs(runs), take_inventory(store, runs)
    listed = [
        {
            "key": stored.key,
            "step": stored.manifest.recipe.step if stored.manifest else "unfinished",
            "bytes": stored.size,
            "used_by": [
                {
                    "study": run.study,
                    "run": run.id,
                    "current": run in latest,
                    "model": entry.model,
                    "dataset": entry.dataset,
                }
                for run, entry in stored.uses
            ],
        }
        for stored in inventory
    ]
    if as_json:
        print_json(listed)
        return
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for stored, item in zip(inventory, listed, strict=True):
        step = str(item["step"])
        users = {
            " / ".join(filter(None, (run.study, entry.model, entry.dataset if stored.expensive else None)))
            for run, entry in stored.uses
            if run in latest
        }
        groups[
            abbreviate(sorted(users), 3) or ("(earlier runs only)" if stored.uses else "(nothing)"), step
        ].append(stored.size)
    rows = [
        (users, step, str(len(sizes)), size(sum(sizes))) for (users, step), sizes in sorted(groups.items())
    ]
    print_rows([("used by", "step", "artifacts", "size"), *rows])
    say(f"\n{size(sum(stored.size for stored in inventory))} in {pluralise(len(inventory), 'artifact')}.\n")
    print_rows([("run", "study", ""), *((run.id, run.study, "current" * (run in latest)) for run in runs)])


@app.command()
def verify(
    source: StudyOrStore,
    repair: Annotated[
        bool, Option("--repair", help="Set damaged parts aside, for the next run to compute again.")
    ] = False,
) -> None:
    """Check every checksum."""
    from farfield.query.results import locate
    from farfield.storage.verify import verify as verify_store

    verdict = verify_store(locate(source)[0], repair=repair)
    for item in verdict.damage:
        say(f"{'set aside' if repair else 'damaged'}: {item.path}")
    checked, damaged = pluralise(verdict.artifacts, "artifact"), pluralise(len(verdict.damage), "file")
    summary = f"{checked} checked, {damaged} damaged."
    if verdict.damage and not repair:
        raise DamagedArtifactError(f"{summary} Add --repair to set them aside.")
    say(summary + " `farfield run` computes what was set aside." * bool(verdict.damage))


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
        Option(metavar="30d", help="Drop runs older than this (s, m, h, d or w), except current ones."),
    ] = None,
) -> None:
    """Remove what no kept run needs."""
    from farfield.query.results import locate
    from farfield.storage.gc import collect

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
