"""Keeping a study's runs from taking the place of another study file's results."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield._utils.names import TRAIN
from farfield.errors import DamagedArtifactError, InputError, NotComputedError, abbreviate
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.precomputed import read_blocks
from farfield.flows.publish import version_of
from farfield.steps.datasets import Index, RowIndex
from farfield.steps.precomputed import Import
from farfield.steps.rows import ROWS, Embedding
from farfield.storage.catalog import Catalog
from farfield.storage.store import Store
from farfield.study import Study
from farfield.study.changes import differing_keys
from farfield.study.inputs import StudyInputs, scan_inputs
from farfield.study.ownership import Owner, find_owner, is_file_of, latest_catalog, possible_names
from farfield.study.summary import StudySummary

Samples = Mapping[tuple[str | None, str | None], Array]
"""The digests of each set's images or precomputed rows, by its model (None for images) and its name."""

log = logging.getLogger(__name__)


def scan_own_inputs(
    study: Study, *, download: bool = False, reread: bool = False
) -> tuple[StudyInputs, Owner | None]:
    """Scan a study's inputs under the first name that it may use, and return them with that name's owner.

    A file always finds a name. A mapping could not be told from the next one, so it raises `InputError`.
    """
    Store(study.store).exists()  # a store of a newer format is refused before anything is read
    for named in possible_names(study):
        owner = find_owner(named)
        scan = functools.cache(functools.partial(scan_inputs, named, download=download, reread=reread))
        if owner is None or not (conflict := _conflict(named, owner, scan)):
            if named.name != study.name:
                log.warning(
                    "Another study file has the name %r in this store, so the runs of %s are kept apart, as "
                    "%r. To choose their name, change its `name:`.",
                    *(study.name, study.file, named.name),
                )
            return scan(), owner
    raise _refusal(study, owner, conflict)


def refuse_takeover(inputs: StudyInputs, owner: Owner) -> None:
    """Raise `InputError` if another study has come to own this one's name since it was scanned."""
    if conflict := _conflict(inputs.study, owner, lambda: inputs):
        raise _refusal(inputs.study, owner, conflict)


def _conflict(study: Study, owner: Owner, scan: Callable[[], StudyInputs]) -> str | None:
    """Return why a study may not use a name, or None.

    It may if it is the owner, or if it says the same as the owner or the latest run, of mostly the same data.
    """
    differing = differing_keys(study, owner.study) if owner.study else None
    if is_file_of(study, owner.file) or differing == []:
        return None
    catalog = latest_catalog(Store(study.store), study.name)
    texts = [
        owner.study and owner.study.definition,
        catalog and StudySummary.from_json(catalog.outline).definition,
    ]
    if study.definition is None or study.definition not in texts:
        return f"differs from it in {abbreviate(differing)}" if differing else "differs from its latest run"
    if not Path(study.folder).samefile(owner.file.parent) and _has_other_data(scan(), owner, catalog):
        return "its paths lead to other data"
    return None


def _refusal(study: Study, owner: Owner | None, conflict: str | None) -> InputError:
    assert owner
    return InputError(
        f"The name {study.name!r} in the store {study.store} belongs to {owner.file}. "
        f"{study.file or 'This study'} has that name too, but {conflict}, so it would take the place of that "
        "file's results. Give it a `name` of its own. It will still share all that is stored."
    )


def _has_other_data(inputs: StudyInputs, owner: Owner, catalog: Catalog | None) -> bool:
    """Return whether these inputs are unlike both the latest run's and the owner's, where known."""
    if catalog and catalog.run.version == version_of(inputs):
        return False
    own = _given_samples(inputs)
    like_latest = _mostly_shared(own, _stored_samples(inputs.store, catalog)) if catalog else None
    like_owner = None
    if owner.study and not like_latest:
        with contextlib.suppress(InputError):  # the owner's data may have moved here
            like_owner = _mostly_shared(own, _given_samples(scan_inputs(owner.study)))
    return False in (like_latest, like_owner) and True not in (like_latest, like_owner)


def _mostly_shared(one: Samples, other: Samples) -> bool | None:
    """Return whether half of the smaller side is shared, both of train and of all sets. None if unknown."""
    sets = one.keys() & other.keys()
    surplus = {
        name: 2 * int((find_rows(one[name], other[name]) >= 0).sum()) - min(len(one[name]), len(other[name]))
        for name in sets
    }
    of_train = sum(count for (_, dataset), count in surplus.items() if dataset == TRAIN)
    return min(of_train, sum(surplus.values())) >= 0 if sets else None


def _given_samples(inputs: StudyInputs) -> Samples:
    from farfield.storage.zarrs import open_foreign

    images: Samples = {(None, name): item.listing.digests for name, item in inputs.images.items()}
    rows: Samples = {
        (model, name): _row_digests(read_blocks(item.file, ROWS, 2048, open_foreign))
        for model, sets in inputs.embeddings.items()
        for name, item in sets.items()
    }
    return {**images, **rows}


def _stored_samples(store: Store, catalog: Catalog) -> Samples:
    samples = {}
    for entry in catalog.entries:
        if not entry.key or entry.state != "done":
            continue
        with contextlib.suppress(NotComputedError, DamagedArtifactError):
            if entry.step == Import.name:
                blocks = Embedding.load(store.open(entry.key)).blocks()
                samples[entry.model, entry.dataset] = _row_digests(block for _, block in blocks)
            elif (
                entry.step == Index.name
                and (table := RowIndex.load(store.open(entry.key)).samples) is not None
            ):
                samples[None, entry.dataset] = as_digests(table["digest"].tolist())
    return samples


def _row_digests(blocks: Iterable[Array]) -> Array:
    return as_digests([digest_bytes(row.tobytes()) for block in blocks for row in block.astype(np.float32)])
