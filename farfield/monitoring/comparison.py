"""What a new export changes on the monitored batches, from their cached rows."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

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
) -> Iterator[tuple[ScoredImage, ScoredImage]]:
    """Yield two exports' verdicts on each monitored image, except those that the study has reviewed.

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
    left_out = 0
    for batch in (batch for batch in new if batch in old):
        both = new[batch].verdicts.merge(old[batch].verdicts, on=["path", "digest"], suffixes=("", "_old"))
        is_reviewed = (
            both["digest"].map(reviewed.__contains__).astype(bool)
        )  # `isin` drops trailing zero bytes
        left_out += int(is_reviewed.sum())
        for row in both[~is_reviewed].astype(object).where(both.notna(), None).to_dict("records"):
            path = os.path.join(folder, batch, row["path"])  # noqa: PTH118 (as it was typed)
            yield (
                ScoredImage(path, row["score"], row["p_value"], row["is_ood"], row["nearest_class"]),
                ScoredImage(
                    path, row["score_old"], row["p_value_old"], row["is_ood_old"], row["nearest_class_old"]
                ),
            )
    log.info("Left out %s, since the study has learnt from them.", pluralise(left_out, "reviewed image"))
