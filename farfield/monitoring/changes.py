"""Comparing a folder with its history: which batches are new, have grown, were renamed or were cleared."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from farfield.errors import pluralise
from farfield.features.data.fingerprints import as_bytes
from farfield.features.data.listing import Listing
from farfield.features.data.names import valid_text
from farfield.monitoring.batches import ScannedFolder
from farfield.monitoring.history import has_rows
from farfield.steps.monitoring import BatchVerdicts, BatchVersion, ImageBatch, identify


@dataclass(frozen=True)
class FolderChanges:
    """The batches to score, the old name of each that was renamed, and notes on the other batches."""

    to_score: dict[str, BatchVersion] = field(default_factory=dict)
    renamed_from: dict[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)


def find_changes(
    folder: ScannedFolder, stored: Mapping[str, BatchVerdicts], inherited: Mapping[str, BatchVerdicts]
) -> FolderChanges:
    """Decide what to score. `inherited` has the batches that only other exports have seen."""
    scanned, changes = folder.batches, FolderChanges()
    skipped = {*folder.settled, *folder.faults}
    known = {name: item for name, item in {**inherited, **stored}.items() if name not in skipped}
    changes.renamed_from.update(_find_renames(scanned, known))
    vacated = set(changes.renamed_from.values())
    for name in dict.fromkeys([*scanned, *inherited]):
        if name in skipped or (name in vacated and name not in scanned):
            continue
        batch = scanned.get(name) or ImageBatch(name, [Listing.of_files([], [], [])], {})
        earlier = None if name in vacated else known.get(changes.renamed_from.get(name, name))
        if earlier is not None and earlier is stored.get(name) and not _needs_scoring(batch, earlier):
            lost = _lost_images(batch, earlier)
            loss = [f"It has lost {pluralise(lost, 'image')} since this test, which stands."] if lost else []
            changes.notes[name] = batch.notes + loss
            continue
        revision = stored[name].revision + 1 if name in stored else 1
        changes.to_score[name] = _next_version(batch, revision, earlier)
    return changes


def _find_renames(scanned: Mapping[str, ImageBatch], known: Mapping[str, BatchVerdicts]) -> dict[str, str]:
    """Match new names with the known batches that have left their own, and whose images they hold."""
    arrived = [batch for name, batch in scanned.items() if name not in known or not known[name].images]
    left = {
        earlier.lowest_digest: earlier
        for name, earlier in (known.items() if arrived else ())
        if earlier.images and (name not in scanned or not _still_holds(scanned[name], earlier))
    }
    renames = {}
    for batch in arrived if left else ():
        digests = as_bytes(batch.listing.digests)
        files = set(zip(map(valid_text, batch.listing.paths), digests, strict=True))
        for earlier in (left[digest] for digest in sorted(left.keys() & digests)):
            table = earlier.verdicts
            if identify(digests)[0] == earlier.content or files >= set(
                zip(table["path"], table["digest"], strict=True)
            ):
                renames[batch.name] = left.pop(earlier.lowest_digest).batch_name
                break
    return renames


def _still_holds(batch: ImageBatch, earlier: BatchVerdicts) -> bool:
    return batch.fingerprint == earlier.fingerprint or earlier.lowest_digest in as_bytes(
        batch.listing.digests
    )


def _needs_scoring(batch: ImageBatch, earlier: BatchVerdicts) -> bool:
    """Tell whether a batch has gained a file, or lost its rows to a repair."""
    if len(batch.listing) and not has_rows(earlier):
        return True
    if batch.fingerprint == earlier.fingerprint:
        return False
    if batch.unopened.keys() - earlier.unreadable.keys() or (batch.notes and not earlier.images):
        return True
    return bool(
        len(batch.listing) and Counter(as_bytes(batch.listing.digests)) - Counter(earlier.files["digest"])
    )


def _lost_images(batch: ImageBatch, earlier: BatchVerdicts) -> int:
    if not len(batch.listing):
        return earlier.images
    if batch.fingerprint == earlier.fingerprint and len(batch.listing) >= earlier.images:
        return 0
    return (Counter(earlier.verdicts["digest"]) - Counter(as_bytes(batch.listing.digests))).total()


def _next_version(batch: ImageBatch, revision: int, earlier: BatchVerdicts | None) -> BatchVersion:
    """Keep what was cleared from a batch, unless another file has taken its path."""
    if earlier is None:
        return BatchVersion(batch, revision)
    paths = {*map(valid_text, batch.listing.paths), *batch.unopened}
    digests, table = set(as_bytes(batch.listing.digests)), earlier.verdicts
    cleared = [
        (path, digest)
        for path, digest in zip(table["path"], table["digest"], strict=True)
        if path not in paths and digest not in digests
    ]
    # Removing a few broken files mends a batch, but an alarm for an unreadable one must stand.
    stands = len(earlier.unreadable) > earlier.images or not paths
    archives = {
        Path(file).name for part in batch.parts if part.storage != "files" for file in set(part.files)
    }
    unreadable = {
        path: why
        for path, why in earlier.unreadable.items()
        if stands and path not in paths and Path(path).name not in archives
    }
    return BatchVersion(batch, revision, earlier, cleared, unreadable)
