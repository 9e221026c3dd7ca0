"""Reading all of a study's image sets."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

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
from farfield.study.summary import DatasetInfo, Role

Options = TypeVar("Options", bound=Dataset)
_MOST_COMPARED = 40


@dataclass(frozen=True)
class ImageSet:
    info: DatasetInfo
    listing: Listing
    skips_undecodable: bool

    @property
    def role(self) -> Role:
        return self.info.role


NamedSets = Iterator[tuple[str, ImageSet]]
Others = Mapping[str, tuple[Dataset, Role]]


def read_image_sets(study: Study, *, download: bool) -> dict[str, ImageSet]:
    """Every set by name. The faults of all sets are reported together."""
    assert study.train and study.val
    reader = _Reader(study, download)
    held: dict[str, tuple[Dataset, Role]] = {VAL: (study.val, "val")}
    if study.calibration:
        held[CALIBRATION] = (study.calibration, "calibration")
    reader.add_task(TRAIN, study.train, DatasetInfo("train"), held)
    for name, ood in study.ood.items():
        reader.add(name, reader.whole(name, ood, DatasetInfo("ood", group=ood.group)))
    for name, shifted in study.shifted.items():
        reader.add(name, reader.shifted(name, shifted))
    for name, probe in study.probes.items():
        tests: Others = {f"{name}/{test}": (options, "probe_test") for test, options in probe.test.items()}
        reader.add_task(f"{name}/{TRAIN}", probe.train, DatasetInfo("probe_train", family=name), tests)
    if reader.faults:
        raise InputError("\n".join(reader.faults))
    return dict(sorted(reader.sets.items(), key=lambda item: (item[0] != TRAIN, item[0] != VAL)))


@dataclass
class _Reader:
    study: Study
    download: bool
    sets: dict[str, ImageSet] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def add(self, entry: str, sets: NamedSets) -> None:
        """Take in the sets of one entry of the study, or note why they cannot be read."""
        try:
            for name, image_set in sets:
                if self.sets.setdefault(name, image_set) is not image_set:
                    raise InputError(f"Two data sets would be named {name!r}. Rename one.")
        except InputError as error:
            self.faults.append(f"{entry}: {error}")

    def add_task(self, name: str, options: Dataset, info: DatasetInfo, others: Others) -> None:
        """A train set, and the `others` that go with it: either held out of it, or sets of their own."""
        held = {other: entry for other, entry in others.items() if entry[0].hold_out}
        self.add(name, self._split(name, options, info, held))
        for other, (other_options, other_role) in others.items():
            if other not in held:
                self.add(other, self.whole(other, other_options, replace(info, role=other_role)))

    def whole(self, name: str, options: Dataset, info: DatasetInfo) -> NamedSets:
        yield name, self._read(options, info)

    def shifted(self, name: str, options: ShiftedSet) -> NamedSets:
        options = self._with_defaults(options, "shifted")
        skips, parts = options.on_error == "skip", []
        if not options.corrupt:
            parts = list(read_corrupted(options, options.severities))
        elif base := self._read(options, DatasetInfo("shifted")) if options.path else self.sets.get(VAL):
            skips, clean = base.skips_undecodable, select(base.listing, options).replace(notes=())
            pairs = itertools.product(options.corrupt, options.severities)
            parts = [(kind, level, clean.replace(corruption=(kind, level))) for kind, level in pairs]
        for kind, level, listing in parts:
            info = DatasetInfo(
                "shifted",
                listing.exif_rotation,
                family=name,
                corruption=kind,
                severity=level,
                derived=bool(options.corrupt),
            )
            yield f"{name}/{kind}/{level}", ImageSet(info, listing, skips)
        if options.path and not parts:
            yield from self.whole(name, options, DatasetInfo("shifted", family=name))

    def _split(self, name: str, options: Dataset, info: DatasetInfo, held: Others) -> NamedSets:
        column = next((other.group_column for other, _ in held.values() if other.group_column), None)
        whole = self._read(options.model_copy(update={"group_column": column}), info)
        rest = whole.listing
        for other, (other_options, other_role) in held.items():
            rest, taken = hold_out(rest, other_options, of=len(whole.listing))
            yield (
                other,
                replace(
                    whole,
                    info=replace(whole.info, role=other_role),
                    listing=select(taken, other_options).replace(notes=()),
                ),
            )
        yield name, replace(whole, listing=rest)

    def _read(self, options: Dataset, info: DatasetInfo) -> ImageSet:
        options = self._with_defaults(options, info.role)
        listing = read_dataset(options, download=self.download)
        return ImageSet(
            replace(info, exif_rotation=listing.exif_rotation), listing, options.on_error == "skip"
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
        name: image_set
        for name, image_set in sets.items()
        if image_set.role in ("train", "val", "calibration", "ood")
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
