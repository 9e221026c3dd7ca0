"""The runs that neither `keep_runs` nor age removes, since later runs lack some of their results."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from farfield.errors import DamagedArtifactError, NotComputedError
from farfield.storage.catalog import Catalog, PublishedRun, current, read_catalog
from farfield.storage.store import Store


def last_good_runs(store: Store, runs: Sequence[PublishedRun]) -> set[PublishedRun]:
    """Return the newest complete one of a study's runs, and the best for each model of the current run.

    A model's best run is the newest in which it finished. If there is none, as when one of its detectors
    always fails, it is the newest of those in which most of its entries are done.
    """
    models: set[str] | None = None
    best: dict[str, tuple[float, PublishedRun]] = {}
    complete: set[PublishedRun] = set()
    for catalog in _newest_first(store, runs):
        if models is None:
            models = {entry.model for entry in catalog.entries if entry.model}
        done = Counter(entry.model for entry in catalog.entries if entry.state == "done")
        unfinished = {entry.model for entry in catalog.entries if entry.state != "done"}
        for model in models & done.keys():
            progress = done[model] if model in unfinished else math.inf
            if model not in best or progress > best[model][0]:
                best[model] = progress, catalog.run
        if not unfinished and not complete:
            complete.add(catalog.run)
        if complete and all(model in best and best[model][0] == math.inf for model in models):
            break
    return complete | {run for _, run in best.values()}


def _newest_first(store: Store, runs: Sequence[PublishedRun]) -> Iterator[Catalog]:
    """Yield the readable catalogs of the whole runs, starting with the current one."""
    latest = current(runs)
    for run in sorted(runs, key=lambda run: (run == latest, run.published_at), reverse=True):
        if not run.thinned:
            with contextlib.suppress(DamagedArtifactError, NotComputedError):
                yield read_catalog(store, run)
