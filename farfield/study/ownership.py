"""Finding the study file that owns a study's name in a store, and telling whether it has changed.

The first file to run under a name owns it, for as long as that file exists and names that study and store.
An edited copy of that file keeps its runs apart, under `NAME (copy 1)`, which it then owns in the same way.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.names import FEW_SHOT, FUSED, REVIEWED
from farfield.errors import DamagedArtifactError, InputError, NotComputedError
from farfield.features.data.review_files import read_reviews, reviews_digest
from farfield.storage.catalog import Catalog, find_catalog
from farfield.storage.owners import read_owner, write_owner
from farfield.storage.store import Store
from farfield.study.loading import NOT_RESULTS, load_study
from farfield.study.schema import Study
from farfield.study.summary import StudySummary


@dataclass(frozen=True)
class Owner:
    """A name's `file`, and the `study` that it holds now, which is None while the file is invalid."""

    file: Path
    study: Study | None
    recorded: bool


def differing_keys(study: Study, other: Study) -> list[str]:
    """Return the keys in which two studies ask for different results, with their paths made absolute."""
    ours, theirs = (item.model_dump(exclude=set(NOT_RESULTS)) for item in (study, other))
    return [key for key in ours if ours[key] != theirs[key]]


def changed_keys(study: Study, summary: StudySummary) -> list[str]:
    """Return the keys of a study that differ from what a run read. Comments and layout do not count."""
    edited = ["reviews"] if _has_other_reviews(study, summary) else []
    return list(dict.fromkeys([*_changed_definitions(study, summary), *edited]))


def _has_other_reviews(study: Study, summary: StudySummary) -> bool:
    """Compare the verdicts with a run's, if their files are at hand. A query needs none of its inputs."""
    if not all(map(os.path.isfile, study.reviews)):
        return False
    try:
        return reviews_digest(read_reviews(study.reviews), study.folder) != summary.reviews
    except InputError:
        return True


def _changed_definitions(study: Study, summary: StudySummary) -> list[str]:
    if study.definition and summary.definition:
        keys = {**summary.definition, **study.definition}
        return [key for key in keys if study.definition.get(key) != summary.definition.get(key)]
    # A study given as a mapping, or run by release 0.1.0, can be compared only by what its summary holds.
    ood = {*study.ood, *(name for model in study.models if model.embeddings for name in model.embeddings.ood)}
    pairs = {
        "models": ([model.name for model in study.models], list(summary.models)),
        "ood": (ood, set(summary.datasets_with_role("ood", "tune", "learn")) - ({REVIEWED} - ood)),
        "detectors": (
            {entry.name for entry in study.rivals},
            {name for name, kind in summary.detectors.items() if kind not in (FUSED, FEW_SHOT)},
        ),
        "betas": (study.betas, list(summary.betas)),
        "metric": (study.metric, summary.metric),
        "shrinkage": (study.shrinkage, summary.shrinkage),
        "cut": (study.cut, summary.cut),
        "whiten_first": (study.whiten_first, summary.whiten_first),
    }
    return [key for key, (now, then) in pairs.items() if now != then]


def possible_names(study: Study) -> list[Study]:
    """Return the study under each name that it may run as, ending with a copy's name that is still free.

    A name that its file owns comes first, and then one whose owner says the same as it does.
    """
    if study.file is None:
        return [study]
    store, named = Store(study.store), [study]
    for number in itertools.count(1):
        named.append(study.model_copy(update={"name": f"{study.name} (copy {number})"}))
        if read_owner(store, named[-1].name) is None:
            break

    def rank(candidate: Study) -> int:
        owner = recorded_owner(store, candidate.name, study)
        if owner and is_file_of(study, owner.file):
            return 0
        return 1 if owner and owner.study and owner.study.definition == study.definition else 2

    return sorted(named, key=rank) if len(named) > 2 else named


def find_owner(study: Study) -> Owner | None:
    """Return the owner of a study's name: the recorded one, or else the file that should be recorded.

    That is a file nearby which made the latest run, or else the study's own. A mapping owns no name.
    """
    return recorded_owner(Store(study.store), study.name, study) or _presumed_owner(study)


def record_owner(study: Study, owner: Owner) -> Owner:
    """Record `owner` unless another has been recorded since it was found, and return the one that stands."""
    store = Store(study.store)
    if owner.recorded:
        return owner
    if not write_owner(store, study.name, owner.file, replace=False):
        if other := recorded_owner(store, study.name, study):
            return other
        write_owner(store, study.name, owner.file, replace=True)
    return Owner(owner.file, owner.study, recorded=True)


def latest_catalog(store: Store, name: str) -> Catalog | None:
    """Return a study's current catalog, unless it cannot be read. The next one then takes its place."""
    with contextlib.suppress(DamagedArtifactError, NotComputedError):
        return find_catalog(store, name)
    return None


def path_of(study: Study) -> Path | None:
    """Return the absolute path of a study's file, with any links left as they are."""
    return Path(os.path.normpath(Path(study.folder, Path(study.file).name))) if study.file else None


def is_file_of(study: Study, file: Path) -> bool:
    """Return whether a study was read from this file. A link in another folder leads to other data."""
    own = path_of(study)
    return own is not None and _place(own) == _place(file)


def _place(file: Path) -> tuple[str, str]:
    return os.path.realpath(file.parent), os.path.realpath(file)


def recorded_owner(store: Store, name: str, running: Study | None = None) -> Owner | None:
    """Return the owner that a store records for a name, if that file is at hand. It may be `running`."""
    record = read_owner(store, name)
    places = record.places(store) if record else []
    for file in places:
        if running and is_file_of(running, file):
            return Owner(file, running, recorded=True)
        if not os.path.isfile(file):  # noqa: PTH113 (Path's method raises in a folder that is closed to us)
            continue
        try:
            study = load_study(file)
        except InputError:
            if file == places[0]:  # the other place may hold the project that this one was copied from
                return Owner(file, None, recorded=True)
        else:
            if _could_own(study, store, name):
                return Owner(file, study, recorded=True)
    return None


def _presumed_owner(study: Study) -> Owner | None:
    """Work out which study file owns this name, when the store has no record of it.

    A copy keeps the `name:` that `init` took from the original's stem, so a file with that stem comes first.
    Then come the files that say what the latest run did, the oldest first.
    """
    own = path_of(study)
    candidates = [Owner(own, study, recorded=False)] if own else []
    catalog = latest_catalog(Store(study.store), study.name)
    summary = StudySummary.from_json(catalog.outline) if catalog else None
    if summary is None or not (own or summary.definition):  # no run yet, or a mapping follows a mapping
        return candidates[0] if candidates else None

    def is_latest(owner: Owner) -> bool:
        return owner.study is not None and not changed_keys(owner.study, summary)

    nearby = (Owner(file, other, recorded=False) for file, other in _nearby(study))
    candidates += [owner for owner in nearby if owner.file.stem == study.name or is_latest(owner)]
    return min(
        candidates,
        key=lambda owner: (owner.file.stem != study.name, not is_latest(owner), _modified(owner.file)),
        default=None,
    )


def _nearby(study: Study) -> Iterator[tuple[Path, Study]]:
    """Yield the other studies of this name and store that lie beside this study, or beside its store."""
    store = Store(study.store)
    folders = {Path(os.path.normpath(study.folder))}
    if "://" not in store.location:
        folders |= {Path(store.location).parent, Path(store.location)}
    for file in sorted(file for folder in folders for file in folder.glob("*.y*ml")):
        with contextlib.suppress(InputError):
            if not is_file_of(study, file) and _could_own(other := load_study(file), store, study.name):
                yield file, other


def _modified(file: Path) -> float:
    with contextlib.suppress(OSError):
        return file.stat().st_mtime
    return float("inf")


def _could_own(study: Study, store: Store, name: str) -> bool:
    """Return whether a study could own this name in this store."""
    is_its_name = re.fullmatch(rf"{re.escape(study.name)}( \(copy \d+\))?", name)
    return bool(is_its_name) and Store(study.store).real_location == store.real_location
