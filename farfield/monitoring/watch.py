"""One call of `monitor`: scan the folder, score what is new, and test the whole history."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farfield._utils.display import showing_progress
from farfield._utils.hashing import digest_json
from farfield.deploy.detector import Detector
from farfield.errors import InputError, RunFailedError, abbreviate, require_posix
from farfield.evaluation.drift import DriftTest
from farfield.features.data.names import valid_text
from farfield.monitoring.alarms import (
    RaisedAlarm,
    alarm_id,
    distinct_counts,
    judge_history,
    with_standing_alarms,
)
from farfield.monitoring.batches import ScannedFolder, scan_batches
from farfield.monitoring.changes import FolderChanges, find_changes
from farfield.monitoring.dates import date_batches, require_order
from farfield.monitoring.history import History, HistoryState, has_rows, latest_versions
from farfield.monitoring.result import BatchFailure, Monitoring, TestedBatch, count_batches
from farfield.monitoring.samples import Sampler
from farfield.monitoring.scoring import ScoringOutcome, score_batches, train_images_of
from farfield.steps.core.workers import Compute
from farfield.steps.monitoring import BatchVerdicts
from farfield.storage.store import Store
from farfield.study import load_study
from farfield.writing import Destination, input_paths
from farfield.writing.kinds import PAGE

PathLike = str | os.PathLike[str]

_NO_REFERENCE = (
    "This export holds no reference rows, so new batches are compared only with its threshold and with the "
    "quiet batches, and a change in the mix of classes can raise an alarm. Run `farfield export` again to "
    "gain them. The history stays."
)

log = logging.getLogger(__name__)


def monitor(
    detector: PathLike,
    folder: PathLike,
    store: PathLike = "store",
    *,
    page: PathLike | None = None,
    level: float = 0.01,
    min_share: float = 0.0,
    study: PathLike | None = None,
    name: str | None = None,
    checkpoint: PathLike | None = None,
    trust_code: bool = False,
    pictures: bool = True,
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    quiet: bool = False,
    verbose: bool = False,
) -> Monitoring:
    """Score each new or grown batch in `folder`, and test it for drift.

    Parameters
    ----------
    detector
        The folder that `export` wrote.
    folder
        It has a subfolder or an archive for each batch. Days may lie in folders of years and months.
    store
        A folder or an `s3://` address. It keeps the history, and shares embeddings with studies.
    page
        An HTML file to write.
    level, min_share
        `level` bounds the chance that an ID batch raises an alarm. With `min_share`, an alarm about the
        images also needs a lower bound on the OOD share above that.
    study
        The detector's study file, so that the page can show train images.
    name
        What to keep the history under. The default is the folder's absolute path.
    checkpoint
        Where the backbone's weights now lie, if they moved.
    trust_code
        Run the Python code that the export holds or names. An export of a `factory` is refused without it.
    pictures
        False keeps all images out of the page.
    scheduler, workers, device, quiet, verbose
        As in `farfield.run`.

    Returns
    -------
    The whole history. Its `alarms` are those that no earlier call has reported. This call now has.

    Raises
    ------
    RunFailedError
        If a whole batch could not be scored. The others were, and its `record` has them.

    Examples
    --------
    >>> result = farfield.monitor("detector", "incoming", page="monitor.html")  # doctest: +SKIP
    >>> [batch.batch for batch in result.alarms]  # doctest: +SKIP
    ['2026-03-09']
    """
    options = WatchOptions(
        detector, folder, store, page, level, min_share, study, name, checkpoint, trust_code, pictures
    )
    with contextlib.nullcontext() if quiet else showing_progress(verbose=verbose):
        result = Watch(options).check(Compute(scheduler, workers, device, verbose=verbose))
    result.mark_reported()
    return result


@dataclass(frozen=True)
class WatchOptions:
    """What to watch, and how to test and show it. The fields are the parameters of `monitor`."""

    detector: PathLike
    folder: PathLike
    store: PathLike
    page: PathLike | None = None
    level: float = 0.01
    min_share: float = 0.0
    study: PathLike | None = None
    name: str | None = None
    checkpoint: PathLike | None = None
    trust_code: bool = False
    pictures: bool = True

    def absolute(self) -> "WatchOptions":
        """Convert all paths to absolute strings, as a Prefect deployment needs them."""
        if not all(os.fspath(path).strip() for path in (self.detector, self.folder, self.store)):
            raise InputError("The paths of the detector, the folder and the store must not be empty.")
        return dataclasses.replace(
            self,
            detector=_absolute(self.detector),
            folder=_absolute(self.folder),
            store=_absolute(self.store),
            page=self.page and _absolute(self.page),
            study=self.study and _absolute(self.study),
            checkpoint=self.checkpoint and _absolute(self.checkpoint),
        )


class Watch:
    """A detector, the folder that it watches, and their history.

    Making one checks the options. It reads no images, writes nothing and imports no torch.
    """

    def __init__(self, options: WatchOptions) -> None:
        require_posix("Monitoring")
        self.options = options = options.absolute()
        self.detector = Detector(options.detector, options.checkpoint, trust_code=options.trust_code)
        if self.detector.card.backbone is None:
            raise InputError(
                f"{self.detector.card.model} came as precomputed embeddings, so {options.detector} has no "
                "network for images, and cannot monitor a folder. `farfield.evaluation.DriftTest` tests "
                "counts of your own."
            )
        self._decoding = self.detector.card.backbone.decoding
        threshold = self.detector.threshold
        self.test = DriftTest(len(threshold.scores), threshold.rank, options.level, options.min_share)
        study = load_study(options.study) if options.study else None
        self.page = None
        if options.page:
            page = Path(options.page)
            if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
                raise InputError(f"The page must be a file that ends in .html, and {page} is not.")
            self.page = Destination(page, PAGE, input_paths(options.folder, options.checkpoint, study))
        name = valid_text(options.name or str(options.folder))
        self.history = History(Store(str(options.store)), name, self.detector.digest)
        self._sampler = Sampler(self.detector)
        self.history.store.exists()  # a store of a newer format is refused

    @property
    def deployment_name(self) -> str:
        """Name the monitor's Prefect deployment, so that two monitors on one server do not share one."""
        return (
            f"{Path(self.options.folder).name} {digest_json([self.history.name, self.options.detector])[:6]}"
        )

    def scan(self, known: Mapping[str, str] | None = None) -> ScannedFolder:
        """List and hash the images of every batch, except those that have their `known` stamps."""
        ignored = [Path(self.options.detector), Path(self.options.store)]
        return scan_batches(Path(self.options.folder), self._decoding, ignored, known)

    def check(self, compute: Compute, announce: Callable[[Monitoring], None] = lambda _: None) -> Monitoring:
        """Score and test the new batches, and write the page. This is the one body of `monitor`.

        `announce` gets the result first, so that an alarm is reported even if the page or a batch fails.
        The caller marks the alarms as reported, once they have arrived.
        """
        result = self._update(compute)
        announce(result)
        self._write_page(result)
        if lines := [f"The batch {item['batch']} failed: {item['error']}" for item in result.failed]:
            raise RunFailedError(
                abbreviate(lines, 12, "\n") + "\nThe next call tries again.", result.record()
            )
        return result

    def review(self) -> Monitoring:
        """Test the history as it is stored. This scores nothing and writes nothing."""
        (stored, _), state = self.history.read(), self.history.state()
        scanned = ScannedFolder({}, {}, [], self._decoding)
        if stored and Path(self.options.folder).is_dir():
            scanned = self.scan(_known_stamps(stored, state))
        return self._test(stored, scanned, state, FolderChanges())[0]

    def forget(self, detector: str | None = None) -> int:
        """Drop histories, so that gc may take their rows, and return the most batches that one had.

        They are those of this export and of the earlier ones in its place, or else the one whose digest
        starts with `detector`.
        """
        histories = self.history.of_all_exports()
        if detector:
            chosen = [history for history in histories if history.detector.startswith(detector)]
        else:
            chosen = [
                item for item in histories if item == self.history or item.state().export == self._place
            ]
        if not chosen or (detector and len(chosen) > 1):
            others = " --histories lists those that it has." if histories else ""
            raise InputError(
                f"{self.history.store.location} has no history of {self.history.name} for "
                f"{f'just one detector {detector}' if detector else 'this detector'}.{others}"
            )
        for history in chosen:
            history.forget()
        return max(histories[history] for history in chosen)

    @property
    def _place(self) -> str:
        return digest_json(self.options.detector)

    def _update(self, compute: Compute) -> Monitoring:
        """Score the batches that are new or have grown, and test all. With none, no network is loaded."""
        pins, state = self.history.pins(), self.history.state()
        stored, lost_to_repair = self.history.read(pins)
        scanned = self.scan(_known_stamps(stored, state))
        inherited = {} if state.inherited else self._inherit(stored)
        changes = find_changes(scanned, stored, inherited)
        require_order({*scanned.batches, *scanned.settled}, stored.keys() - changes.renamed_from.values())
        scored = ScoringOutcome(stored, {}, 0, [])
        if changes.to_score:
            scored = score_batches(self.history, self.detector, changes, stored, pins, compute)
        stored, errors = scored.stored, {**scanned.faults, **scored.errors}
        for name in errors:
            changes.to_score.pop(name, None)

        result, assessments, raised = self._test(stored, scanned, state, changes)
        new_state = HistoryState(
            self.detector.title,
            self._place,
            inherited=not errors.keys() & inherited.keys(),
            reference=self._sampler.reference_digest,
            assessments=assessments,
            stamps=_matching_stamps(stored, scanned),
            raised=raised,
        )
        if stored and new_state != state:
            self.history.save_state(new_state)
        notes = [*scanned.notes, *self._notes(scored, lost_to_repair, is_empty=not stored and not errors)]
        new_notes = [
            f"{batch.batch}: {note}" for batch in result.batches if batch.new for note in batch.notes
        ]
        for note in notes + new_notes:
            log.warning(note)
        failed = [BatchFailure(batch=name, error=error) for name, error in errors.items()]
        return dataclasses.replace(result, images_embedded=scored.images_embedded, failed=failed, notes=notes)

    def _notes(self, scored: ScoringOutcome, lost_to_repair: int, *, is_empty: bool) -> Iterator[str]:
        if lost_to_repair:
            yield (
                f"A repair of the store took the verdicts of {count_batches(lost_to_repair)}. Those still in "
                "the folder are scored again."
            )
        if scored.without_rows:
            yield (
                f"Left out {count_batches(len(scored.without_rows))} of an earlier export, whose images are "
                f"gone and whose rows this backbone lacks: {abbreviate(scored.without_rows, 3)}."
            )
        if is_empty:
            yield f"{valid_text(str(self.options.folder))} has no subfolders yet, and so no batches."
        elif not self._sampler.reference_digest:
            yield _NO_REFERENCE

    def _inherit(self, stored: Mapping[str, BatchVerdicts]) -> dict[str, BatchVerdicts]:
        """Find the batches that only other exports have seen in this folder."""
        others = latest_versions(item for item in self.history.of_all_exports() if item != self.history)
        # Release 0.2.0 raised the count test's alarm as it scored a batch, and kept no record of that.
        old = [item for item in (*others.values(), *stored.values()) if item.identity is None]
        self.history.mark_reported(
            {alarm_id(item) for item in old if self.test.alarm(*distinct_counts(item))}
        )
        # A batch that was renamed between two exports is taken under its last name.
        by_images = {alarm_id(item): item for item in (*others.values(), *stored.values())}
        return {
            name: item
            for name, item in others.items()
            if name not in stored and by_images[alarm_id(item)] is item
        }

    def _test(
        self,
        stored: Mapping[str, BatchVerdicts],
        scanned: ScannedFolder,
        state: HistoryState,
        changes: FolderChanges,
    ) -> tuple[Monitoring, dict[str, Any], dict[str, RaisedAlarm]]:
        """Test every batch in order, reusing cached results. Also return the results and alarms to keep."""
        dates, reported = date_batches(stored), self.history.reported()
        stored = {name: stored[name] for name in dates}
        # An empty folder that has gone, or whose days were cleared, is no missing batch.
        above = {str(folder) for name in stored if "/" in name for folder in Path(name).parents}
        present = {*scanned.batches, *scanned.settled} - above
        expected = {name for name, item in stored.items() if name in present or alarm_id(item) in reported}
        cache = dict(state.assessments) if state.reference == self._sampler.reference_digest else {}
        judged = judge_history(stored, dates, expected, self._sampler, self.test, cache)
        reasons, raised = with_standing_alarms(judged.reasons, stored, state.raised, self.test)
        ids = {
            name: raised[name]["id"] if name in raised else alarm_id(stored[name])
            for name in stored
            if reasons[name]
        }
        batches = [
            TestedBatch.of(
                item,
                self.test,
                reasons[name],
                new=name in changes.to_score,
                notes=[*judged.notes[name], *changes.notes.get(name, ())],
            )
            for name, item in stored.items()
        ]
        result = Monitoring(
            self.history,
            self.detector.title,
            self.test,
            batches,
            images_embedded=0,
            failed=[],
            notes=[],
            stored=stored,
            reasons=reasons,
            quiet=judged.quiet,
            alarms=[item for item in batches if item.alarm and ids[item.batch] not in reported],
            alarm_ids=ids,
            folder=Path(self.options.folder),
            at_hand=scanned,
            sampler=self._sampler,
        )
        return result, judged.assessments, raised

    def _write_page(self, result: Monitoring) -> None:
        if self.page is None:
            return
        from farfield.report.monitor_page import write_monitor_page

        study = self.options.study
        train = train_images_of(self.detector, study or self.options.store)
        if study and train is None:
            log.warning("%s has no train rows of this detector's network, so the page shows none.", study)
        write_monitor_page(result, self.page, train, pictures=self.options.pictures)


def _known_stamps(stored: Mapping[str, BatchVerdicts], state: HistoryState) -> dict[str, str]:
    """Return, by name, the stamps under which batches need not be read again."""
    return {
        name: state.stamps[item.artifact.key]
        for name, item in stored.items()
        if item.artifact.key in state.stamps and has_rows(item)
    }


def _matching_stamps(stored: Mapping[str, BatchVerdicts], scanned: ScannedFolder) -> dict[str, str]:
    """Return, by the keys of verdicts, the stamps of the batches that are still as they were scored."""
    matching = [
        name
        for name, batch in scanned.batches.items()
        if name in stored
        and batch.fingerprint == stored[name].fingerprint
        and len(batch.listing) >= stored[name].images
    ]
    return {
        stored[name].artifact.key: scanned.stamps[name]
        for name in (*scanned.settled, *matching)
        if name in scanned.stamps
    }


def _absolute(path: PathLike) -> str:
    text = os.fspath(path)
    return text if "://" in text else os.path.normpath(Path(text).expanduser().absolute())
