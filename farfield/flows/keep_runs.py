"""`keep_runs`: thinning a study's earlier runs once a run has ended."""

import contextlib
import functools
import logging
from typing import TYPE_CHECKING

from farfield.errors import FarfieldError, NotComputedError, pluralise
from farfield.storage.catalog import Catalog
from farfield.storage.leases import StoreBusyError
from farfield.storage.store import Store
from farfield.study import Study
from farfield.study.ownership import Owner

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


def thin_earlier_runs(study: Study, owner: Owner | None = None) -> None:
    """Apply `keep_runs`, or that of the file which owns the name if it keeps more.

    A store that is busy or at fault leaves it to the next run.
    """
    owning = owner.study if owner else study
    if study.keep_runs is None or owning is None or owning.keep_runs is None:
        return
    from farfield.steps.thinned import kept_files
    from farfield.storage.thinning import Kept, thin

    store = Store(study.store)
    kept = Kept(kept_files, functools.partial(_tables, store))
    try:
        if thinned := thin(store, study.name, max(study.keep_runs, owning.keep_runs), kept):
            log.info("Thinned %s, as `keep_runs` asks.", pluralise(len(thinned), "earlier run"))
    except StoreBusyError:
        log.info("The store is in use by another job, so a later run will thin the earlier ones.")
    except FarfieldError as error:
        log.warning("Thinning the earlier runs is left to a later run. %s", error)


def _tables(store: Store, catalog: Catalog) -> dict[str, "pd.DataFrame"]:
    """The leaderboard, whose intervals are of means over sets and so need the bootstrap replicates."""
    from farfield.query.results import Results
    from farfield.query.view import View

    with contextlib.suppress(NotComputedError):  # a repair has set part of the run aside
        return {"leaderboard": Results(View(store, catalog)).leaderboard()}
    return {}
