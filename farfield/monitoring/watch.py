"""One call of `monitor`: scan the folder, score what is new, and test the whole history."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from farfield._utils.display import showing_progress
from farfield._utils.hashing import digest_json
from farfield.deploy.monitored import MonitoredDetector
from farfield.errors import InputError, RunFailedError, abbreviate, pluralise, require_posix
from farfield.evaluation.drift import DriftTest
from farfield.features.data.accounting import valid_text
from farfield.flows.local import run_locally
from farfield.monitoring.batches import ScannedFolder, scan_batches
from farfield.monitoring.history import BatchFailure, History, Monitoring, TestedBatch, count_batches
from farfield.monitoring.work import MonitorRun, gained_and_lost
from farfield.query.training_images import TrainImages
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

    Raises
    ------
    RunFailedError
        If a whole batch could not be scored. The others were, and its `record` has them.
    """
    watch = Watch.open(detector, folder, store, page, level, min_share, study, name, checkpoint, trust_code)
    compute = Compute(scheduler, workers, device)
    with contextlib.nullcontext() if quiet else showing_progress(verbose=verbose):
        result, scanned = watch.check(lambda state: run_locally(state, compute, verbose=verbose))
        watch.write_page(result, scanned, pictures=pictures)
    raise_failures(result)
    return result


def raise_failures(result: Monitoring) -> None:
    if lines := [f"The batch {item['batch']} failed: {item['error']}" for item in result.failed]:
        raise RunFailedError(abbreviate(lines, 12, "\n") + "\nThe next call tries again.", result.record())


@dataclass(frozen=True)
class Watch:
    """A detector, the folder that it watches, and how batches are tested and shown."""

    detector: MonitoredDetector
    export: Path
    folder: Path
    history: History
    test: DriftTest
    page: Destination | None
    study: Path | None

    @classmethod
    def open(
        cls,
        export: PathLike,
        folder: PathLike,
        store: PathLike,
        page: PathLike | None,
        level: float,
        min_share: float,
        study: PathLike | None,
        name: str | None,
        checkpoint: PathLike | None,
        trust_code: bool,
    ) -> "Watch":
        """Check the arguments of `monitor`. It reads no images, and writes nothing."""
        require_posix("Monitoring")
        if not all(os.fspath(path).strip() for path in (export, folder, store)):
            raise InputError("The paths of the detector, the folder and the store must not be empty.")
        weights = str(_absolute(checkpoint)) if checkpoint else None
        detector = MonitoredDetector(_absolute(export), weights, trust_code=trust_code)
        test = DriftTest(len(detector.threshold.scores), detector.threshold.rank, level, min_share)
        if page and (_absolute(page).is_dir() or Path(page).suffix.lower() not in (".html", ".htm")):
            raise InputError(f"The page must be a file that ends in .html, and {os.fspath(page)} is not.")
        inputs = input_paths(_absolute(folder), weights, load_study(study) if study else None)
        location = os.fspath(store) if "://" in os.fspath(store) else str(_absolute(store))
        history = History(Store(location), valid_text(name or str(_absolute(folder))), detector.digest)
        history.store.exists()  # a store of a newer format is refused
        return cls(
            detector,
            _absolute(export),
            _absolute(folder),
            history,
            test,
            Destination(_absolute(page), PAGE, inputs) if page else None,
            _absolute(study) if study else None,
        )

    @property
    def deployment_name(self) -> str:
        """A name that two monitors on one Prefect server do not share."""
        return f"{self.folder.name} {digest_json([self.history.name, str(self.export)])[:6]}"

    def scan(self) -> ScannedFolder:
        ignored = [self.export, Path(self.history.store.location)]
        return scan_batches(self.folder, self.detector.reading.decoding(), ignored)

    def check(self, complete: Callable[[MonitorRun], None]) -> tuple[Monitoring, ScannedFolder]:
        """Have `complete` score the new batches. With none, it writes nothing and loads no network."""
        scanned = self.scan()
        stored, lost_to_repair = self.history.read()
        due, remarks = {}, {}
        for name, batch in scanned.batches.items():
            gained, lost = gained_and_lost(batch, stored[name]) if name in stored else (1, 0)
            if gained:
                due[name] = batch
                continue
            remarks[name] = batch.notes
            if lost:
                remarks[name].append(f"It has lost {pluralise(lost, 'image')} since this test, which stands.")

        errors, images_embedded, notes = dict(scanned.faults), 0, list(scanned.notes)
        if lost_to_repair:
            notes.append(
                f"A repair of the store took the verdicts of {count_batches(lost_to_repair)}. Those still in "
                "the folder are scored again."
            )
        if due:
            state = MonitorRun.of(self.history, self.detector, due, stored)
            complete(state)
            errors |= state.errors()
            images_embedded, stored = state.images_embedded, self.history.read()[0]
        if not stored and not errors:
            notes.append(f"{valid_text(str(self.folder))} has no subfolders yet, and so no batches.")
        batches = [
            TestedBatch.of(
                item, self.test, new=name in due and name not in errors, notes=remarks.get(name, ())
            )
            for name, item in stored.items()
        ]
        failed = [BatchFailure(batch=name, error=error) for name, error in errors.items()]
        for note in (
            *notes,
            *(f"{item.batch}: {note}" for item in batches if item.new for note in item.notes),
        ):
            log.warning(note)
        title = self.detector.title
        return Monitoring(
            self.history, title, self.test, batches, images_embedded, failed, notes, stored
        ), scanned

    def write_page(self, result: Monitoring, scanned: ScannedFolder, *, pictures: bool) -> None:
        if self.page:
            from farfield.report.monitor_page import write_monitor_page

            listings = {name: batch.listing for name, batch in scanned.batches.items()}
            write_monitor_page(result, self.page, listings, self._train_images(), pictures=pictures)

    def forget(self) -> int:
        """Drop the history, so that gc may take its rows. Return how many batches it had."""
        store = self.history.store
        paths = pin_paths(store, *self.history.pinned_as)
        if not paths:
            raise InputError(f"{store.location} has no history of {self.history.name} for this detector.")
        for path in paths:
            store.backend.delete(path)
        return len(paths)

    def _train_images(self) -> TrainImages | None:
        train = self.detector.train_images(self.study or self.history.store.location)
        if self.study and train is None:
            log.warning(
                "%s has no train rows of this detector's network, so the page shows none.", self.study
            )
        return train


def _absolute(path: PathLike) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))
