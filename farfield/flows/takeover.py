"""Keeping a study's runs from taking the place of another study file's results."""

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path

from farfield.errors import InputError, abbreviate
from farfield.flows.publish import version_of
from farfield.query.same_study import InputDigests
from farfield.storage.catalog import Catalog
from farfield.storage.store import Store
from farfield.study import Study
from farfield.study.inputs import StudyInputs, scan_inputs
from farfield.study.ownership import (
    Owner,
    differing_keys,
    find_owner,
    is_file_of,
    latest_catalog,
    possible_names,
)
from farfield.study.summary import StudySummary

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
    """Explain why this study may not publish under a name, or return None if it may.

    It may if it is the owner, or if it says the same as the owner or the latest run, of mostly the same data.
    """
    differing = differing_keys(study, owner.study) if owner.study else None
    if is_file_of(study, owner.file):
        return None
    catalog = latest_catalog(Store(study.store), study.name)
    texts = [
        owner.study and owner.study.definition,
        catalog and StudySummary.from_json(catalog.outline).definition,
    ]
    if differing != [] and (study.definition is None or study.definition not in texts):
        return f"differs from it in {abbreviate(differing)}" if differing else "differs from its latest run"
    if not Path(study.folder).samefile(owner.file.parent) and _has_other_inputs(scan(), owner, catalog):
        return "its paths lead to other data or weights"
    return None


def _refusal(study: Study, owner: Owner | None, conflict: str | None) -> InputError:
    assert owner
    return InputError(
        f"The name {study.name!r} in the store {study.store} belongs to {owner.file}. "
        f"{study.file or 'This study'} has that name too, but {conflict}, so it would take the place of that "
        "file's results. Give it a `name` of its own. It will still share all that is stored."
    )


def _has_other_inputs(inputs: StudyInputs, owner: Owner, catalog: Catalog | None) -> bool:
    """Return whether these inputs are unlike both the latest run's and the owner's, where those are known."""
    if catalog and catalog.run.version == version_of(inputs):
        return False
    own = InputDigests.of_inputs(inputs)
    findings = [own.resembles(InputDigests.of_run(inputs.store, catalog)) if catalog else None]
    if owner.study and not findings[0]:
        with contextlib.suppress(InputError):  # the owner's data may have moved here
            findings.append(own.resembles(InputDigests.of_inputs(scan_inputs(owner.study))))
    return False in findings and True not in findings
