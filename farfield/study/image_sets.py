"""Reading all of a study's image sets."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from farfield._utils.names import CALIBRATION, TRAIN, VAL
from farfield.errors import InputError, pluralise
from farfield.features.data.accounting import Account
from farfield.features.data.contents import content_notes
from farfield.features.data.corrupted import read_corrupted
from farfield.features.data.formats import read_dataset
from farfield.features.data.listing import Listing
from farfield.features.data.options import Dataset, ReadingOptions
from farfield.features.data.selection import hold_out, select
from farfield.study.labels import check_labels, one_class_notes
from farfield.study.overlaps import COMPARED_ROLES, Hashed, overlaps
from farfield.study.readings import Reading
from farfield.study.schema import ShiftedSet, Study
from farfield.study.summary import DatasetInfo, Role

Options = TypeVar("Options", bound=Dataset)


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
    sets = dict(sorted(reader.sets.items(), key=lambda item: (item[0] != TRAIN, item[0] != VAL)))
    for name, image_set in sets.items():
        if image_set.role != "ood":
            train = sets[f"{image_set.info.family}/{TRAIN}" if image_set.role.startswith("probe") else TRAIN]
            listing = image_set.listing
            check_labels(name, image_set.role, listing.classes, train.listing.classes, listing.paths)
    return sets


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
            skips, clean = base.skips_undecodable, base.listing
            if not options.path:
                clean = select(
                    clean.replace(account=Account("made from val", clean.account.labels_from)), options
                )
            pairs = itertools.product(options.corrupt, options.severities)
            parts = [(kind, level, clean.replace(corruption=(kind, level))) for kind, level in pairs]
        for kind, level, listing in parts:
            info = DatasetInfo(
                "shifted",
                listing.decoding.exif_rotation,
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
                    listing=select(taken, other_options),
                ),
            )
        yield name, replace(whole, listing=rest)

    def _read(self, options: Dataset, info: DatasetInfo) -> ImageSet:
        options = self._with_defaults(options, info.role)
        listing = read_dataset(options, download=self.download, needs_labels=info.role != "ood")
        return ImageSet(
            replace(
                info, exif_rotation=listing.decoding.exif_rotation, pixel_range=listing.decoding.pixel_range
            ),
            listing,
            options.on_error == "skip",
        )

    def _with_defaults(self, options: Options, role: Role) -> Options:
        """OOD sets and probes have classes of their own, so the study's label space does not reach them."""
        names = set(ReadingOptions.model_fields)
        if role in ("ood", "probe_train", "probe_test"):
            names.remove("label_space")
        return options.model_copy(
            update={n: getattr(self.study, n) for n in names if getattr(options, n) is None}
        )


def image_readings(sets: Mapping[str, ImageSet]) -> Iterator[Reading]:
    for name, members in _entries(sets).items():
        listing, account = members[0].listing, _account(members)
        if members[0].info.corruption:
            account = account.replace(
                format=f"{account.format}, in {pluralise(len(members), 'corrupted set')}"
            )
        yield Reading.of(name, sum(len(member.listing) for member in members), listing.classes.names, account)


def image_notes(sets: Mapping[str, ImageSet]) -> Iterator[str]:
    """The warnings about each set, about images that two share, and about a train set without classes."""
    for name, members in _entries(sets).items():
        first, notes = members[0], [*_account(members).notes]
        if not first.info.derived:
            notes += content_notes(first.listing, labels_are_used=first.role != "ood")
        yield from (f"{name}: {note}" for note in notes)
    compared = {
        name: Hashed(image_set.listing.hashes, image_set.listing.paths)
        for name, image_set in sets.items()
        if image_set.role in COMPARED_ROLES
    }
    yield from overlaps(compared, "image")
    yield from one_class_notes({name: sets[name].listing.classes for name in (TRAIN, VAL)})


def _entries(sets: Mapping[str, ImageSet]) -> dict[str, list[ImageSet]]:
    """The sets as they are described: the many corruptions of one entry of the study go together."""
    entries: dict[str, list[ImageSet]] = {}
    for name, image_set in sets.items():
        family = image_set.info.family if image_set.info.corruption else None
        entries.setdefault(family or name, []).append(image_set)
    return entries


def _account(members: Sequence[ImageSet]) -> Account:
    if members[0].info.derived:  # all are made of the same files
        return members[0].listing.account
    return Account.joined([member.listing.account for member in members])
