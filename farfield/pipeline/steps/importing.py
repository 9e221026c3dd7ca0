"""Streaming precomputed embeddings into the store."""

import numpy as np

from farfield._utils.arrays import require_finite
from farfield.errors import InputError
from farfield.features.fingerprints import file_stamps
from farfield.features.precomputed import Precomputed, columns, content_digest, files_of
from farfield.pipeline.jobs import Job
from farfield.storage.blocks import Blocks
from farfield.storage.store import Store
from farfield.storage.zarrs import Layout, open_foreign

_CHUNK_ROWS, _CHUNK_BYTES = 2048, 32 << 20


def import_embeddings(job: Job, store: Store) -> None:
    file: Precomputed = job.context["file"]
    chunk = min(file.rows, _CHUNK_ROWS, max(1, _CHUNK_BYTES // (4 * max(file.widths.values()))))
    dimensions = {"embedding": ("sample", "feature"), "logits": ("sample", "logit")}
    layouts = {
        name: Layout(dimensions[name], (file.rows, width), "float32", chunk)
        for name, width in file.widths.items()
    }
    target = Blocks.begin(store, job.key, layouts, {})
    missing, parts = set(target.missing()), files_of(file.path)
    stamps, unchanged = file_stamps(parts), content_digest(file.path) == file.content
    with columns(file.path, open_foreign) as found:
        streams = [found[name].blocks(target.layout.chunk_rows) for name in layouts]
        for block, arrays in enumerate(zip(*streams, strict=True)):
            if block not in missing:
                continue
            values = {}
            for name, array in zip(layouts, arrays, strict=True):
                what = f"{job.dataset}: '{name}' in {file.path}"
                if array.dtype.kind not in "fiub":
                    raise InputError(f"{what} holds {array.dtype}, not real numbers.")
                with np.errstate(over="ignore"):
                    values[name] = array.astype(np.float32, copy=False)
                require_finite(values[name], what, target.layout.rows_of(block).start)
            # Checked after reading and before writing, since chunks are kept for later attempts.
            if not (unchanged and np.array_equal(file_stamps(parts), stamps)):
                raise InputError(f"{file.path} changed after it was indexed. Run again to take it in.")
            target.write(block, values)
    target.finish(job.recipe, {"rows": file.rows, "width": file.widths["embedding"]})
