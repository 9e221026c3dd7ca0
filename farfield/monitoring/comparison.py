"""What a new export changes on the monitored batches, from their cached rows."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from farfield.deploy.scoring import ScoredImage
from farfield.errors import InputError, pluralise
from farfield.monitoring.result import Monitoring, count_batches
from farfield.monitoring.watch import Watch, WatchOptions
from farfield.query import open_store
from farfield.steps.core.workers import Compute
from farfield.steps.reviews import RecordReviews

log = logging.getLogger(__name__)


def monitored_pairs(
    exports: Sequence[tuple[Path, Path | None]],
    folder: str,
    study: Path,
    compute: Compute,
    *,
    name: str | None,
    trust_code: bool,
) -> dict[str, list[tuple[ScoredImage, ScoredImage]]]:
    """Pair two exports' verdicts on the images of each monitored batch, less the study's reviewed ones.

    `exports` has each one's folder and any checkpoint. Both histories are brought up to date, and their
    alarms stay unreported.
    """
    view = open_store(study).view
    reviewed = record.digests if (record := view.find(RecordReviews)) else set()
    histories: list[Monitoring] = []
    for detector, checkpoint in exports:
        options = WatchOptions(
            detector, folder, view.store.location, name=name, checkpoint=checkpoint, trust_code=trust_code
        )
        watch = Watch(options)
        if not watch.history.of_all_exports():
            raise InputError(
                f"{view.store.location} has no history of {watch.history.name}. Run `farfield monitor` with "
                "that --store first, or give its --name."
            )
        histories.append(watch.check(compute))
    new, old = (history.stored for history in histories)
    if apart := len(new.keys() ^ old.keys()):
        log.warning(
            "Left out %s, whose files are gone and whose rows one export lacks.", count_batches(apart)
        )
    left_out, pairs = 0, {}
    for batch in (batch for batch in new if batch in old):
        both = new[batch].verdicts.merge(old[batch].verdicts, on=["path", "digest"], suffixes=("", "_old"))
        is_reviewed = (
            both["digest"].map(reviewed.__contains__).astype(bool)
        )  # `isin` drops trailing zero bytes
        left_out += int(is_reviewed.sum())
        rows = both.astype(object).where(both.notna(), None)[~is_reviewed].to_dict("records")
        pairs[batch] = [
            (_scored(folder, batch, row, ""), _scored(folder, batch, row, "_old")) for row in rows
        ]
    log.info("Left out %s, since the study has learnt from them.", pluralise(left_out, "reviewed image"))
    return pairs


def _scored(folder: str, batch: str, row: Mapping[Hashable, Any], suffix: str) -> ScoredImage:
    verdict = (row[name + suffix] for name in ("score", "p_value", "is_ood", "nearest_class"))
    return ScoredImage(str(Path(folder, batch, row["path"])), *verdict)
