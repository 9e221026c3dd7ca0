"""Telling a second checkout of a study from a copy whose paths lead to other data or other weights."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import JsonObject, digest_bytes
from farfield.errors import DamagedArtifactError, NotComputedError
from farfield.features.data.fingerprints import as_digests, find_rows
from farfield.features.data.labels import Labels
from farfield.features.data.precomputed import read_blocks
from farfield.steps.datasets import Index, RowIndex
from farfield.steps.networks import Resolve
from farfield.steps.precomputed import Import
from farfield.steps.rows import ROWS, Embedding
from farfield.storage.catalog import Catalog
from farfield.storage.store import Store
from farfield.study.inputs import StudyInputs

_MIN_SHARED = 0.75  # of each set, so that a checkout may have gained or lost some images


@dataclass(frozen=True)
class InputDigests:
    """The digests of the data and weights that a study read."""

    sets: Mapping[tuple[str | None, str | None], tuple[Array, Labels]]
    """Each set's digests (N, 16) and labels, by its model (None for images) and its name."""
    networks: Mapping[str | None, JsonObject]
    """The settings of each model's source, with the digests of its local files."""

    @classmethod
    def of_inputs(cls, inputs: StudyInputs) -> "InputDigests":
        from farfield.storage.zarrs import open_foreign

        sets: dict[tuple[str | None, str | None], tuple[Array, Labels]] = {}
        for name, images in inputs.images.items():
            sets[None, name] = images.listing.digests, images.listing.classes
        for model, given in inputs.embeddings.items():
            for name, item in given.items():
                sets[model, name] = (
                    _row_digests(read_blocks(item.file, ROWS, 2048, open_foreign)),
                    item.file.labels,
                )
        trained = {model.name for model in inputs.study.models if model.training}
        networks = {name: settings for name, (_, settings) in inputs.networks.items() if name not in trained}
        return cls(sets, json.loads(json.dumps(networks)))

    @classmethod
    def of_run(cls, store: Store, catalog: Catalog) -> "InputDigests":
        """Read as much of a run's inputs as is still stored."""
        done = {entry.slot: entry.key for entry in catalog.entries if entry.key and entry.state == "done"}
        sets, networks = {}, {}
        for (step, model, dataset, part), key in done.items():
            with contextlib.suppress(NotComputedError, DamagedArtifactError):
                if step == Resolve.name and part is None:
                    networks[model] = store.open(key).manifest.recipe.settings
                elif step == Index.name:
                    index = RowIndex.load(store.open(key))
                    if index.samples is not None:
                        sets[model, dataset] = as_digests(index.samples["digest"].tolist()), index.labels
                    elif imported := done.get((Import.name, model, dataset, None)):
                        blocks = Embedding.load(store.open(imported)).blocks()
                        sets[model, dataset] = _row_digests(rows for _, rows in blocks), index.labels
        return cls(sets, networks)

    def resembles(self, other: "InputDigests") -> bool | None:
        """Return whether both have the same networks, and nearly the same samples. None means unknown."""
        for model in self.networks.keys() & other.networks.keys():
            if any(other.networks[model].get(name) != value for name, value in self.networks[model].items()):
                return False
        names = self.sets.keys() & other.sets.keys()
        return all(_mostly_shared(*self.sets[name], *other.sets[name]) for name in names) if names else None


def _mostly_shared(digests: Array, labels: Labels, other_digests: Array, other_labels: Labels) -> bool:
    """Return whether two sets have the same classes, and most of their samples under the same labels."""
    places = find_rows(digests, other_digests)
    shared = int(np.sum((places >= 0) & (labels.codes == other_labels.codes[places])))
    return labels.names == other_labels.names and shared >= _MIN_SHARED * max(
        len(digests), len(other_digests)
    )


def _row_digests(blocks: Iterable[Array]) -> Array:
    return as_digests([digest_bytes(row.tobytes()) for block in blocks for row in block.astype(np.float32)])
