"""What `farfield store ls` prints."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from farfield._utils.hashing import Json
from farfield.cli.printing import print_rows, say, size
from farfield.errors import abbreviate, pluralise
from farfield.storage.catalog import PublishedRun, current_runs, list_runs, read_catalog
from farfield.storage.pins import MONITOR, list_pins
from farfield.storage.store import Store
from farfield.storage.upkeep.inventory import ArtifactUsage, Usage, User, measure, stored_keys
from farfield.storage.upkeep.spares import SPARE_ROWS

_MAX_RUNS = 10  # of each study


def list_artifacts(store: Store) -> list[Json]:
    """List every artifact, with each whole run and each pin that uses it."""
    runs = list_runs(store)
    latest = current_runs(runs)
    used_by, pinned_by = defaultdict(list), defaultdict(list)
    for run in runs:
        if not run.thinned:
            about: dict[str, Json] = {"study": run.study, "run": run.id, "current": run in latest}
            for entry in read_catalog(store, run).entries:
                used_by[entry.key].append({**about, "model": entry.model, "dataset": entry.dataset})
    for pin in list_pins(store):
        for key in pin.keys:
            pinned_by[key].append({"data": pin.data, "model": pin.model})
    return [
        {
            "key": stored.key,
            "step": stored.step,
            "bytes": stored.size,
            "files": len(stored.files),
            "used_by": used_by[stored.key],
            "pinned_by": pinned_by[stored.key],
        }
        for stored in measure(store, stored_keys(store))
    ]


def print_usage(usage: Usage, *, all_runs: bool) -> None:
    _print_kinds(usage)
    total = sum(artifact.size for artifact in usage.artifacts.values()) + sum(run.size for run in usage.runs)
    say(
        f"\n{size(total)} in {pluralise(len(usage.artifacts), 'artifact')} and "
        f"{pluralise(len(usage.runs), 'run')}."
    )
    for line in _what_can_be_freed(usage):
        say(line)
    if usage.runs:
        say()
        _print_runs(usage.runs, all_runs)


def _print_kinds(usage: Usage) -> None:
    """Print a row for each model and kind of artifact, the largest first, with a total for each model."""
    groups: dict[str, dict[tuple[str, str], list[ArtifactUsage]]] = defaultdict(lambda: defaultdict(list))
    for artifact in usage.artifacts.values():
        model = _users(artifact, with_dataset=False)
        users = _users(artifact, with_dataset=True) if artifact.is_embedding else model
        groups[model][users, artifact.step].append(artifact)
    rows = [("used by", "kind", "artifacts", "size", "of earlier runs only")]
    for model, kinds in sorted(groups.items()):
        by_size = sorted(
            kinds.items(), key=lambda item: (-sum(artifact.size for artifact in item[1]), item[0])
        )
        rows += [(users, step, *_figures(artifacts)) for (users, step), artifacts in by_size]
        if len(kinds) > 1:
            rows.append(
                (model, "(all)", *_figures([one for artifacts in kinds.values() for one in artifacts]))
            )
    if thinned := [run.size for run in usage.runs if run.thinned]:
        rows.append(("(thinned runs)", "tables", f"{len(thinned):,}", size(sum(thinned)), size(sum(thinned))))
    print_rows(rows)


def _users(artifact: ArtifactUsage, *, with_dataset: bool) -> str:
    if not artifact.users:
        return "(images that left their sets)" if artifact.step == SPARE_ROWS else "(nothing)"
    return abbreviate(sorted({_user(user, with_dataset) for user in artifact.users}), 3)


def _user(user: User, with_dataset: bool) -> str:
    names = [user.study or "(embed)", user.model, user.dataset if with_dataset else None]
    if user.study is None and user.model and user.model.startswith(MONITOR):
        names[:2] = "(monitor)", user.model.removeprefix(MONITOR)[:8]
    return " / ".join(name for name in names if name)


def _figures(artifacts: Sequence[ArtifactUsage]) -> tuple[str, str, str]:
    total, earlier = sum(artifact.size for artifact in artifacts), _of_earlier_runs(artifacts)
    return f"{len(artifacts):,}", size(total), size(earlier) if earlier else ""


def _of_earlier_runs(artifacts: Sequence[ArtifactUsage]) -> int:
    return sum(artifact.size for artifact in artifacts if artifact.users and not artifact.current)


def _what_can_be_freed(usage: Usage) -> list[str]:
    lines = [f"`farfield store gc --delete` would free {size(usage.garbage.size)}."]
    if spared := sum(stored.size for stored in usage.garbage.spared):
        lines.append(
            f"With --embeddings it would free {size(spared)} more, of rows and networks that nothing uses."
        )
    if earlier := _of_earlier_runs(list(usage.artifacts.values())):
        lines.append(
            f"Earlier runs hold {size(earlier)}, which a lower `keep_runs` or gc's --older-than releases."
        )
    return lines


def _print_runs(runs: Sequence[PublishedRun], all_runs: bool) -> None:
    latest, left = current_runs(runs), Counter(run.study for run in runs)
    rows = []
    for run in runs:
        if all_runs or left[run.study] <= _MAX_RUNS or run in latest:
            rows.append((run.id, run.study, "current" if run in latest else "thinned" if run.thinned else ""))
        left[run.study] -= 1
    print_rows([("run", "study", ""), *rows])
    if hidden := len(runs) - len(rows):
        say(f"--all-runs also lists the {pluralise(hidden, 'older run')}.")
