"""What the store keeps of a monitored folder: each export's verdicts, and which alarms were reported.

pinned/.../VERSION.json             a pin for each batch under each export
monitors/NAME/DETECTOR.json         that history's `HistoryState`
monitors/NAME/reported/ID.json      some alarms, which count as reported once ID.done exists
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from farfield._utils.hashing import digest_json
from farfield.errors import DamagedArtifactError, NotComputedError
from farfield.steps.monitoring import BatchVerdicts
from farfield.storage.pins import MONITOR, Pin, list_pins, pin_paths
from farfield.storage.records import seal, unseal
from farfield.storage.store import Store


@dataclass(frozen=True)
class HistoryState:
    """What a history keeps beside its pins. Nearly all can be made again, so a damaged one is ignored."""

    title: str = ""
    export: str = ""
    """A digest of the export's path, which its successors share."""
    inherited: bool = False
    """Whether the batches of the folder's other histories have been taken over."""
    reference: str = ""
    """A digest of the reference rows that the `assessments` were made with."""
    assessments: Mapping[str, Any] = field(default_factory=dict)
    stamps: Mapping[str, str] = field(default_factory=dict)
    """By the key of a batch's verdicts, the stamp of its files when they were last found to match."""
    raised: Mapping[str, Any] = field(default_factory=dict)
    """By a batch's name, its `RaisedAlarm`."""


@dataclass(frozen=True)
class History:
    """Where one detector's history of one folder is kept."""

    store: Store
    name: str
    detector: str

    @property
    def short_name(self) -> str:
        """Return the name for a page that may be passed on. Of an absolute path, that is its last part."""
        path = PurePosixPath(self.name)
        return path.name if path.is_absolute() else self.name

    @property
    def pinned_as(self) -> tuple[str, str]:
        """Return the `data` and `model` under which this history's batches are pinned."""
        return self.name, f"{MONITOR}{self.detector}"

    def pins(self) -> list[Pin]:
        return list_pins(self.store, *self.pinned_as)

    def read(self, pins: Iterable[Pin] | None = None) -> tuple[dict[str, BatchVerdicts], int]:
        """Load each batch's latest verdicts, among these pins or all. Count those that a repair took."""
        stored, lost = [], 0
        for pin in self.pins() if pins is None else pins:
            try:
                stored.append(BatchVerdicts.load(self.store.open(pin.embedding)))
            except NotComputedError:
                lost += 1
        stored.sort(key=lambda verdicts: verdicts.revision)
        return {verdicts.batch_name: verdicts for verdicts in stored}, lost

    def of_all_exports(self) -> dict["History", int]:
        """Find every export's history of this folder, with the number of its batches."""
        models = Counter(pin.model for pin in list_pins(self.store) if pin.data == self.name)
        return {
            dataclasses.replace(self, detector=model.removeprefix(MONITOR)): count
            for model, count in sorted(models.items())
            if model.startswith(MONITOR)
        }

    def state(self) -> HistoryState:
        return HistoryState(**self._read(self._state_path))

    def save_state(self, state: HistoryState) -> None:
        self.store.backend.replace(self._state_path, seal(vars(state)))

    def reported(self) -> set[str]:
        """Return the ids of the alarms that were reported for this folder, under any export."""
        names = self.store.backend.names(self._receipts)
        done = [name.removesuffix(".done") for name in names if name.endswith(".done")]
        return {
            alarm for name in done for alarm in self._read(f"{self._receipts}/{name}.json").get("alarms", ())
        }

    def mark_reported(self, alarms: Collection[str]) -> None:
        """Record that these alarms have arrived. Only the last system call takes effect, and for them all."""
        if alarms:
            path = f"{self._receipts}/{digest_json(sorted(alarms))}"
            self.store.backend.replace(f"{path}.json", seal({"alarms": sorted(alarms)}))
            self.store.backend.touch(f"{path}.done")

    def forget(self) -> None:
        """Drop this history. What was reported goes with the folder's last one."""
        for path in (self._state_path, *pin_paths(self.store, *self.pinned_as)):
            self.store.backend.delete(path)
        for item in () if self.of_all_exports() else self.store.backend.list(self._receipts):
            self.store.backend.delete(item.path)

    @property
    def _state_path(self) -> str:
        return f"monitors/{digest_json(self.name)}/{self.detector}.json"

    @property
    def _receipts(self) -> str:
        return f"monitors/{digest_json(self.name)}/reported"

    def _read(self, path: str) -> dict[str, Any]:
        with contextlib.suppress(DamagedArtifactError):  # at worst, an alarm is raised again
            return unseal(self.store.backend.read(path) or b"", path)
        return {}


def latest_versions(histories: Iterable[History]) -> dict[str, BatchVerdicts]:
    """Merge several exports' histories of a folder, taking the latest version of each batch."""
    versions = [verdicts for history in histories for verdicts in history.read()[0].values()]
    versions.sort(key=lambda verdicts: verdicts.artifact.manifest.made["time"])
    return {verdicts.batch_name: verdicts for verdicts in versions}


def has_rows(verdicts: BatchVerdicts) -> bool:
    """Tell whether a batch's rows are stored. Only a repair removes them."""
    return all(verdicts.artifact.store.has(layer.key) for layer in verdicts.layers)
