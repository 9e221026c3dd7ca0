"""Recording a data set's rows, and finding the images that cannot be decoded."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from farfield._utils.arrays import spans
from farfield._utils.progress import tracking
from farfield.features.datasets.listing import Listing
from farfield.features.datasets.reading import read_bytes
from farfield.features.decoding import UndecodableError, decode
from farfield.pipeline.jobs import Job, Workshop, label


def index(jobs: Sequence[Job], workshop: Workshop) -> None:
    """Store each row's class, and for images its path and digest. It runs where the listing already is."""
    for job in jobs:
        listing: Listing | None = job.context.get("listing")
        labels = listing.classes if listing else job.context["labels"]
        tables = {}
        if listing:
            paths, digests = list(map(_valid_text, listing.paths)), [row.tobytes() for row in listing.digests]
            tables["samples"] = pd.DataFrame(
                {"path": paths, "label": pd.array(listing.labels, "string"), "digest": digests}
            )
            skipped = [(_valid_text(path), reason) for path, reason in job.context["skipped"]]
            tables["skipped"] = pd.DataFrame(skipped, columns=["path", "reason"], dtype="string")
        workshop.store.save(
            job.recipe,
            record={
                "rows": len(labels.codes),
                "classes": labels.names,
                "skipped": len(job.context.get("skipped", ())),
            },
            arrays={"class": (("sample",), labels.codes)},
            tables=tables,
        )


def screen(jobs: Sequence[Job], workshop: Workshop) -> None:
    for job in jobs:
        listing: Listing = job.context["listing"]
        parts = [
            listing.take(span) for span in spans(len(listing), int(np.clip(len(listing) // 16, 64, 2048)))
        ]
        undecodable: dict[str, str] = {}
        with tracking(label(*job.slot[:3]), len(listing), "images") as advance:
            for number, found in workshop.workers.map(_undecodable, [(part,) for part in parts]):
                undecodable |= found
                advance(len(parts[number]))
        workshop.store.save(job.recipe, record={"undecodable": dict(sorted(undecodable.items()))})


def _undecodable(listing: Listing) -> dict[str, str]:
    found = {}
    for row, data in read_bytes(listing):
        try:
            decode(data, "it")
        except UndecodableError as error:
            found[listing.digests[row].tobytes().hex()] = str(error)
    return found


def _valid_text(path: str) -> str:
    """A file name that is not valid UTF-8 can be read, but Parquet cannot hold it."""
    return path if path.isascii() else path.encode(errors="surrogateescape").decode(errors="replace")
