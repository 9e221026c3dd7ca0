"""Reading all of a study's image sets."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np

from farfield._utils.names import CALIBRATION, TRAIN, VAL
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.datasets.corrupted import read_corrupted
from farfield.features.datasets.formats import read_dataset
from farfield.features.datasets.listing import Listing
from farfield.features.datasets.options import Dataset, ReadingOptions
from farfield.features.datasets.selection import hold_out, select
from farfield.features.fingerprints import find_rows
from farfield.study.schema import ShiftedSet, Study

Role = Literal["train", "val", "calibration", "ood", "shifted", "probe_train", "probe_test"]
Options = TypeVar("Options", bound=Dataset)
_MOST_COMPARED = 40


@dataclass(frozen=True)
class ImageSet:
    """`about` is what a catalog says of the set besides its role: its group, severity and so on."""

    role: Role
    listing: Listing
    skips_undecodable: bool
    about: Mapping[str, Any] = field(default_factory=dict)


Found = Iterator[tuple[str, ImageSet]]
Others = Mapping[str, tuple[Dataset, Role]]


def read_image_sets(study: Study, *, download: bool) -> dict[str, ImageSet]:
    """Every set by name. The faults of all sets are reported together."""
    assert study.train and study.val
    reader = _Reader(study, download)
    held: dict[str, tuple[Dataset, Role]] = {VAL: (study.val, "val")}
    if study.calibration:
        held[CALIBRATION] = (study.calibration, "calibration")
    reader.add_task(TRAIN, study.train, "train", held)
    for name, ood in study.ood.items():
        reader.add(name, reader.whole(name, ood, "ood", group=ood.group))
    for name, shifted in study.shifted.items():
        reader.add(name, reader.shifted(name, shifted))
    for name, probe in study.probes.items():
        tests: Others = {f"{name}/{test}": (options, "probe_test") for test, options in probe.test.items()}
        reader.add_task(f"{name}/{TRAIN}", probe.train, "probe_train", tests, family=name)
    if reader.faults:
        raise InputError("\n".join(reader.faults))
    return dict(sorted(reader.sets.items(), key=lambda item: (item[0] != TRAIN, item[0] != VAL)))


@dataclass
class _Reader:
    study: Study
    download: bool
    sets: dict[str, ImageSet] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def add(self, entry: str, found: Found) -> None:
        """Take in the sets of one entry of the study, or note why they cannot be read."""
        try:
            for name, image_set in found:
                if self.sets.setdefault(name, image_set) is not image_set:
                    raise InputError(f"Two data sets would be named {name!r}. Rename one.")
        except InputError as error:
            self.faults.append(f"{entry}: {error}")

    def add_task(self, name: str, options: Dataset, role: Role, others: Others, **about: Any) -> None:
        """A train set, and the `others` that go with it: either held out of it, or sets of their own."""
        held = {other: entry for other, entry in others.items() if entry[0].hold_out}
        self.add(name, self._split(name, options, role, held, about))
        for other, (other_options, other_role) in others.items():
            if other not in held:
                self.add(other, self.whole(other, other_options, other_role, **about))

    def whole(self, name: str, options: Dataset, role: Role, **about: Any) -> Found:
        yield name, self._read(options, role, about)

    def shifted(self, name: str, options: ShiftedSet) -> Found:
        options = self._with_defaults(options, "shifted")
        skips, parts = options.on_error == "skip", []
        if not options.corrupt:
            parts = list(read_corrupted(options, options.severities))
        elif base := self._read(options, "shifted", {}) if options.path else self.sets.get(VAL):
            skips, clean = base.skips_undecodable, select(base.listing, options).replace(notes=())
            pairs = itertools.product(options.corrupt, options.severities)
            parts = [(kind, level, clean.replace(corruption=(kind, level))) for kind, level in pairs]
        for kind, level, listing in parts:
            about = {"family": name, "corruption": kind, "severity": level, "derived": bool(options.corrupt)}
            yield f"{name}/{kind}/{level}", ImageSet("shifted", listing, skips, about)
        if options.path and not parts:
            yield from self.whole(name, options, "shifted", family=name)

    def _split(
        self, name: str, options: Dataset, role: Role, held: Others, about: Mapping[str, Any]
    ) -> Found:
        column = next((other.group_column for other, _ in held.values() if other.group_column), None)
        whole = self._read(options.model_copy(update={"group_column": column}), role, about)
        rest = whole.listing
        for other, (other_options, other_role) in held.items():
            rest, taken = hold_out(rest, other_options, of=len(whole.listing))
            yield (
                other,
                replace(whole, role=other_role, listing=select(taken, other_options).replace(notes=())),
            )
        yield name, replace(whole, listing=rest)

    def _read(self, options: Dataset, role: Role, about: Mapping[str, Any]) -> ImageSet:
        options = self._with_defaults(options, role)
        return ImageSet(
            role, read_dataset(options, download=self.download), options.on_error == "skip", about
        )

    def _with_defaults(self, options: Options, role: Role) -> Options:
        """OOD sets and probes have classes of their own, so the study's label space does not reach them."""
        names = set(ReadingOptions.model_fields)
        if role in ("ood", "probe_train", "probe_test"):
            names.remove("label_space")
        return options.model_copy(
            update={n: getattr(self.study, n) for n in names if getattr(options, n) is None}
        )


def overlaps(sets: Mapping[str, ImageSet]) -> Iterator[str]:
    """A note for each pair of sets that share images, which biases every metric."""
    compared = {
        name: found for name, found in sets.items() if found.role in ("train", "val", "calibration", "ood")
    }
    names = list(compared)[:_MOST_COMPARED]
    # Eight bytes tell a billion images apart, and sort ten times as fast as sixteen.
    short = {name: np.sort(compared[name].listing.digests.view(np.uint64)[:, 0]) for name in names}
    for index, first in enumerate(names):
        for second in names[index + 1 :]:
            places = np.searchsorted(short[first], short[second]).clip(max=len(short[first]) - 1)
            if (short[first][places] == short[second]).any():
                one, other = compared[first].listing, compared[second].listing
                twins = find_rows(other.digests, one.digests)
                rows = np.flatnonzero(twins >= 0)
                examples = [f"{other.paths[row]} = {one.paths[twins[row]]}" for row in rows[:2]]
                yield (
                    f"{second} and {first} share {pluralise(len(rows), 'identical image')}, which "
                    "biases every "
                    f"metric: {abbreviate(examples)}{', ...' * (len(rows) > 2)}."
                )
