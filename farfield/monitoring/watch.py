"""One call of `monitor`: scan the folder, score what is new, and test the whole history."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.display import showing_progress
from farfield._utils.hashing import digest_json
from farfield.deploy.detector import Detector
from farfield.errors import InputError, RunFailedError, abbreviate, pluralise, require_posix
from farfield.evaluation.drift import DriftTest
from farfield.features.data.names import valid_text
from farfield.monitoring.batches import ScannedFolder, scan_batches
from farfield.monitoring.history import BatchFailure, History, Monitoring, TestedBatch, count_batches
from farfield.monitoring.scoring import gained_and_lost, score_batches, train_images_of
from farfield.steps.core.workers import Compute
from farfield.storage.pins import pin_paths
from farfield.storage.store import Store
from farfield.study import load_study
from farfield.writing import Destination, input_paths
from farfield.writing.kinds import PAGE

PathLike = str | os.PathLike[str]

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
    """Score each new or grown subfolder of `folder`, and test it for drift.

    Parameters
    ----------
    detector
        The folder that `export` wrote.
    folder
        It has a subfolder for each batch.
    store
        A folder or an `s3://` address. It keeps the history, and shares embeddings with studies.
    page
        An HTML file to write.
    level, min_share
        An alarm needs a p-value under `level`, and a lower bound on the OOD share above `min_share`.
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
    The whole history. Its `alarms` are those of the batches that were new or had grown in this call.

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
        return Watch(options).check(Compute(scheduler, workers, device, verbose=verbose))


@dataclass(frozen=True)
class WatchOptions:
    """What to watch, and how to test and show it. The fields are the parameters of `monitor`."""

    detector: PathLike
    folder: PathLike
    store: PathLike
    page: PathLike | None
    level: float
    min_share: float
    study: PathLike | None
    name: str | None
    checkpoint: PathLike | None
    trust_code: bool
    pictures: bool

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
        threshold = self.detector.threshold
        self.test = DriftTest(len(threshold.scores), threshold.rank, options.level, options.min_share)
        study = load_study(options.study) if options.study else None
        self._page = None
        if options.page:
            page = Path(options.page)
            if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
                raise InputError(f"The page must be a file that ends in .html, and {page} is not.")
            self._page = Destination(page, PAGE, input_paths(options.folder, options.checkpoint, study))
        name = valid_text(options.name or str(options.folder))
        self.history = History(Store(str(options.store)), name, self.detector.digest)
        self.history.store.exists()  # a store of a newer format is refused

    @property
    def deployment_name(self) -> str:
        """Name the monitor's Prefect deployment, so that two monitors on one server do not share one."""
        return (
            f"{Path(self.options.folder).name} {digest_json([self.history.name, self.options.detector])[:6]}"
        )

    def scan(self) -> ScannedFolder:
        """List and hash the images of every batch."""
        assert self.detector.card.backbone
        ignored = [Path(self.options.detector), Path(self.options.store)]
        return scan_batches(Path(self.options.folder), self.detector.card.backbone.decoding, ignored)

    def check(self, compute: Compute, announce: Callable[[Monitoring], None] = lambda _: None) -> Monitoring:
        """Score and test the new batches, and write the page. This is the one body of `monitor`.

        `announce` gets the result first, so that an alarm is reported even if the page or a batch fails.
        """
        scanned = self.scan()
        result = self._test(scanned, compute)
        announce(result)
        self._write_page(result, scanned)
        if lines := [f"The batch {item['batch']} failed: {item['error']}" for item in result.failed]:
            raise RunFailedError(
                abbreviate(lines, 12, "\n") + "\nThe next call tries again.", result.record()
            )
        return result

    def forget(self) -> int:
        """Drop the history, so that gc may take its rows. Return how many batches it had."""
        store = self.history.store
        paths = pin_paths(store, *self.history.pinned_as)
        if not paths:
            raise InputError(f"{store.location} has no history of {self.history.name} for this detector.")
        for path in paths:
            store.backend.delete(path)
        return len(paths)

    def _test(self, scanned: ScannedFolder, compute: Compute) -> Monitoring:
        """Score the batches that are new or have grown, and test all. With none, no network is loaded."""
        stored, lost_to_repair = self.history.read()
        new, batch_notes = {}, {}
        for name, batch in scanned.batches.items():
            gained, lost = gained_and_lost(batch, stored[name]) if name in stored else (1, 0)
            if gained:
                new[name] = batch
                continue
            batch_notes[name] = batch.notes
            if lost:
                batch_notes[name].append(
                    f"It has lost {pluralise(lost, 'image')} since this test, which stands."
                )
        errors, images_embedded, notes = dict(scanned.faults), 0, list(scanned.notes)
        if lost_to_repair:
            notes.append(
                f"A repair of the store took the verdicts of {count_batches(lost_to_repair)}. Those still in "
                "the folder are scored again."
            )
        if new:
            failures, images_embedded = score_batches(self.history, self.detector, new, stored, compute)
            errors |= failures
            stored, _ = self.history.read()
        if not stored and not errors:
            notes.append(f"{valid_text(str(self.options.folder))} has no subfolders yet, and so no batches.")
        batches = [
            TestedBatch.of(
                item, self.test, new=name in new and name not in errors, notes=batch_notes.get(name, ())
            )
            for name, item in stored.items()
        ]
        new_notes = [f"{batch.batch}: {note}" for batch in batches if batch.new for note in batch.notes]
        for note in notes + new_notes:
            log.warning(note)
        failed = [BatchFailure(batch=name, error=error) for name, error in errors.items()]
        return Monitoring(
            self.history, self.detector.title, self.test, batches, images_embedded, failed, notes, stored
        )

    def _write_page(self, result: Monitoring, scanned: ScannedFolder) -> None:
        if self._page is None:
            return
        from farfield.report.monitor_page import write_monitor_page

        study = self.options.study
        train = train_images_of(self.detector, study or self.options.store)
        if study and train is None:
            log.warning("%s has no train rows of this detector's network, so the page shows none.", study)
        listings = {name: batch.listing for name, batch in scanned.batches.items()}
        write_monitor_page(result, self._page, listings, train, pictures=self.options.pictures)


def _absolute(path: PathLike) -> str:
    text = os.fspath(path)
    return text if "://" in text else os.path.normpath(Path(text).expanduser().absolute())
