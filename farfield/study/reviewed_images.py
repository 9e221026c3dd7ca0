"""Finding the image that each review means: by its digest if that is known, and otherwise by its path."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import DamagedArtifactError, InputError, NotComputedError, abbreviate, pluralise
from farfield.features.data.fingerprints import as_digests, file_digests, find_rows
from farfield.features.data.listing import Listing
from farfield.features.data.names import is_image, normalise_name, valid_text
from farfield.features.data.options import Dataset
from farfield.features.data.reader import has_dataset_suffix, read_dataset
from farfield.features.data.review_files import Review, relative_path
from farfield.storage.pins import MONITOR, list_pins
from farfield.storage.store import Store
from farfield.study.ownership import latest_catalog
from farfield.study.reviews import Reviewed
from farfield.study.schema import Study

REVIEWS_STEP, REVIEWS_FILE = "reviews", "reviews.json"
"""The step that records which image each review meant, and its file: a list of what `record_of` gives."""


@dataclass(frozen=True)
class FoundImages:
    """The image of each review, the `sources` that hold those which are at hand, and any warnings."""

    samples: Sequence[Reviewed] = ()
    sources: Sequence[Listing] = ()
    notes: Sequence[str] = ()


def find_images(reviews: Sequence[Review], listings: Mapping[str, Listing], study: Study) -> FoundImages:
    """Identify each reviewed image, and raise `InputError` for those that nothing identifies.

    `listings` are the study's sets. A verdict stays with the image that it was given for, even if another
    has taken its path.
    """
    if not reviews:
        return FoundImages()
    # A set's own reading of a container comes first, since its options decide what the paths are.
    others = list(_read_outside(reviews, listings.values(), study))
    at_path = _digests_at({review.path for review in reviews}, [*listings.values(), *others])
    recorded = _recorded(study) if any(not review.digest for review in reviews) else {}
    meant = [review.digest or recorded.get(_line(review, study.folder)) for review in reviews]
    digests = [digest or at_path.get(review.path) for review, digest in zip(reviews, meant, strict=True)]
    lost = {review.path for review, digest in zip(reviews, digests, strict=True) if not digest}
    history = _monitored(Store(study.store), lost) if lost else {}
    for (path, *_), known in recorded.items():  # its verdict or its label may have been edited since
        history.setdefault(os.path.normpath(Path(study.folder, path)), set()).add(known)

    identified, errors, replaced = [], [], []
    for review, digest in zip(reviews, digests, strict=True):
        candidates = {digest} if digest else history.get(review.path, set())
        if len(candidates) != 1:
            errors.append(str(review.error(_why_unknown(review.path, len(candidates)))))
            continue
        identified.append(replace(review, digest=next(iter(candidates))))
        if at_path.get(review.path) not in (None, *candidates):
            replaced.append(review)
    if errors:
        raise InputError(abbreviate(errors, 10, "\n"))

    wanted = as_digests([review.digest or b"" for review in identified])
    copies = _copies(wanted, listings)
    samples = [
        Reviewed(review, int(hashed), _own_row(review, copies[review.digest or b""], listings, at_path))
        for review, hashed in zip(identified, wanted.view(np.uint64)[:, 0], strict=True)
    ]
    sources = [item.take(find_rows(item.digests, wanted) >= 0) for item in (*listings.values(), *others)]
    notes = [_describe_replaced(replaced, at_path)] if replaced else []
    return FoundImages(samples, [source for source in sources if len(source)], notes)


def record_of(review: Review, folder: str) -> list[str | None]:
    """List what a run records of a review: its path from the study's folder, verdict, label and digest."""
    assert review.digest
    return [*_line(review, folder), review.digest.hex()]


_Line = tuple[str, str, str | None]


def _line(review: Review, folder: str) -> _Line:
    return relative_path(review.path, folder), review.verdict, review.label


def _recorded(study: Study) -> dict[_Line, bytes]:
    """Read the digest that each review had in the study's last run."""
    store = Store(study.store)
    catalog = latest_catalog(store, study.name) if store.exists() else None
    for entry in catalog.entries if catalog else ():
        if entry.step == REVIEWS_STEP and entry.key:
            with contextlib.suppress(NotComputedError, DamagedArtifactError):
                rows = json.loads(store.open(entry.key).read(REVIEWS_FILE))
                # Of lines that differ in their digests alone, the first was there before the file changed.
                return {(path, word, label): bytes.fromhex(text) for path, word, label, text in rows[::-1]}
    return {}


def _monitored(store: Store, paths: Collection[str]) -> dict[str, set[bytes]]:
    """Find the digests that these paths had in the batches that a monitor has stored."""
    found = defaultdict(set)
    resolved = {path: os.path.realpath(path) for path in paths}
    for pin in list_pins(store) if store.exists() else ():
        if not pin.model.startswith(MONITOR) or not store.has(pin.embedding):
            continue
        artifact = store.open(pin.embedding)
        batch = artifact.manifest.recipe.settings["batch_name"]
        # A history is named by its folder, unless the user chose a name. Then any folder may be meant.
        start = f"{os.path.realpath(pin.data)}/{batch}/" if pin.data.startswith("/") else f"/{batch}/"
        if inside := {path: real.partition(start)[2] for path, real in resolved.items() if start in real}:
            table = artifact.table("verdicts", ["path", "digest"])
            digests = dict(zip(table["path"], table["digest"], strict=True))
            for path, name in inside.items():
                if name in digests:
                    found[path].add(digests[name])
    return dict(found)


def _read_outside(
    reviews: Sequence[Review], listings: Collection[Listing], study: Study
) -> Iterator[Listing]:
    """List the reviewed loose files, and the containers with reviewed members that no set has read."""
    paths = sorted({review.path for review in reviews})
    files = [path for path in paths if is_image(path) and os.path.isfile(path)]  # noqa: PTH113
    digests = file_digests(files, f"{study.reviews[0]}/reviewed images")
    yield Listing.of_files(files, [None] * len(files), files).replace(digests=digests)
    read = {file for listing in listings if listing.storage != "files" for file in set(listing.files)}
    parents = {str(parent) for path in set(paths) - set(files) for parent in Path(path).parents}
    for parent in sorted(parents - read):
        if has_dataset_suffix(parent) and os.path.isfile(parent):  # noqa: PTH113
            yield read_dataset(Dataset.model_construct(path=parent, labelled=False), needs_labels=False)


def _comparable(path: str) -> str:
    return normalise_name(valid_text(path))


def _digests_at(paths: Collection[str], listings: Sequence[Listing]) -> dict[str, bytes]:
    """Find the digest of the image that lies at each of these paths now. The first listing with it counts."""
    wanted = {_comparable(path): path for path in paths}
    names = {path.rpartition("/")[2] for path in wanted}
    found: dict[str, bytes] = {}
    for listing in listings:
        spellings = [listing.files] if listing.storage == "files" else [listing.paths, listing.own_paths]
        for shown in spellings:
            for row in (row for row, path in enumerate(shown) if _last_part(path) in names):
                location = shown[row] if listing.storage == "files" else f"{listing.files[row]}/{shown[row]}"
                if path := wanted.get(_comparable(location)):
                    found.setdefault(path, listing.digests[row].tobytes())
    return found


def _last_part(path: str) -> str:
    return _comparable(path[path.rfind("/") + 1 :])


def _copies(digests: Array, listings: Mapping[str, Listing]) -> dict[bytes, list[tuple[str, int]]]:
    """List the set and the row of every copy of each of these images (M, 16)."""
    copies = defaultdict(list)
    for name, listing in listings.items():
        for row in np.flatnonzero(find_rows(listing.digests, digests) >= 0).tolist():
            copies[listing.digests[row].tobytes()].append((name, row))
    return copies


def _own_row(
    review: Review,
    copies: Sequence[tuple[str, int]],
    listings: Mapping[str, Listing],
    at_path: Collection[str],
) -> tuple[tuple[str, int], ...]:
    """Choose the rows that are the reviewed file itself, among the copies of its image.

    If that path is gone, its set may have moved. Then the set's own name and the path within it must agree.
    """
    path = _comparable(review.path)

    def is_named(name: str, row: int) -> bool:
        location = _comparable(listings[name].location(row))
        if review.path in at_path:
            return location == path or _resolve_folder(location) == _resolve_folder(path)
        depth = listings[name].paths[row].count("/") + 2
        return location.split("/")[-depth:] == path.split("/")[-depth:]

    return tuple(copy for copy in copies if is_named(*copy))


def _resolve_folder(path: str) -> Path:
    """Follow the links in a path's folders. A link to a file is a copy of its own."""
    return Path(os.path.realpath(Path(path).parent), Path(path).name)


def _why_unknown(path: str, candidates: int) -> str:
    if candidates:
        return f"{path} is gone, and has held {candidates} images. Say which is meant in the column `digest`."
    return f"there is no image {path}, and the store knows of none. A relative path starts at this file."


def _describe_replaced(reviews: Sequence[Review], at_path: Mapping[str, bytes]) -> str:
    first = reviews[0]
    return (
        f"{pluralise(len(reviews), 'file')} changed after being reviewed, such as {Path(first.path).name}. "
        "A verdict stays with the image that was seen. To review the new one, give its digest, which is "
        f"{at_path[first.path].hex()}."
    )
