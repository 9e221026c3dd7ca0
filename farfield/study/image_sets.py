"""Reading all of a study's image sets."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from farfield._utils.names import CALIBRATION, CIFAR_STRENGTHS, TRAIN, VAL
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.checks import content_notes, refuse_masks
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.options import Dataset, ReadingOptions, refuse_options
from farfield.features.data.reader import read_corrupted, read_dataset
from farfield.features.data.review_files import Review
from farfield.features.data.selection import exclude, hold_out, select
from farfield.study.reviewed_images import FoundImages, find_images
from farfield.study.reviews import ReviewOutcome, apply_reviews
from farfield.study.schema import ShiftedSet, Study
from farfield.study.sets import OOD_ROLES, ImageSet, check_labels, notes_across, set_roles, without_copies
from farfield.study.summary import DatasetInfo, Reading, Role

AnyDataset = TypeVar("AnyDataset", bound=Dataset)
NamedSets = Iterator[tuple[str, ImageSet]]
Companions = Mapping[str, tuple[Dataset, Role]]
"""The sets that go with a train set, by name: val and calibration, or a probe's test sets."""

_SUBSET_OPTIONS = {
    *("hold_out", "group_column", "group_pattern"),
    *("exclude", "classes", "limit_per_class", "seed", "on_error"),
}
"""The options that apply to a set whose images come from another set."""


@dataclass(frozen=True)
class ImageReviews:
    """The images that a study's reviews name, and what the verdicts did."""

    found: FoundImages = field(default_factory=FoundImages)
    outcome: ReviewOutcome[ImageSet] = field(default_factory=ReviewOutcome)

    @property
    def notes(self) -> list[str]:
        return [*self.found.notes, *self.outcome.notes]


def read_image_sets(
    study: Study, reviews: Sequence[Review], *, download: bool
) -> tuple[dict[str, ImageSet], ImageReviews]:
    """Read every image set by name, and apply the reviews. The errors of all sets are raised together."""
    assert study.train and study.val
    reader, roles = _Reader(study, download), set_roles(study, study.learning_sets)
    companions = {
        name: (getattr(study, name), roles[name].role) for name in (VAL, CALIBRATION) if name in roles
    }
    reader.add_task(TRAIN, study.train, roles[TRAIN], companions)
    for name, ood in study.ood.items():
        reader.add(name, reader.whole(name, ood, roles[name]))
    # After the split, which a verdict must not change. Before copies are dropped, since it may remove one.
    reviewed = reader.review(reviews)
    reader.drop_copies(*companions)
    for name, shifted in study.shifted.items():
        parts = reader.shifted(name, shifted, roles[name])
        reader.add(name, ((part, reviewed.outcome.without_taught(part, item)) for part, item in parts))
        reader.drop_copies(name)  # corrupted sets have other names, and are no copies
    for name, probe in study.probes.items():
        tests: Companions = {
            f"{name}/{test}": (options, "probe_test") for test, options in probe.test.items()
        }
        reader.add_task(f"{name}/{TRAIN}", probe.train, DatasetInfo("probe_train", family=name), tests)
        reader.drop_copies(*tests)
    if reader.errors:
        raise InputError("\n".join(reader.errors))
    sets = dict(sorted(reader.sets.items(), key=lambda item: (item[0] != TRAIN, item[0] != VAL)))
    check_labels(sets, train_is_labelled=study.train.labelled, joined_classes=reviewed.outcome.joined_classes)
    return sets, reviewed


@dataclass
class _Reader:
    """Collects a study's image sets, and the errors of those that cannot be read."""

    study: Study
    download: bool
    sets: dict[str, ImageSet] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def add(self, entry: str, sets: NamedSets) -> None:
        """Add the sets of one entry of the study, or record why they cannot be read."""
        try:
            for name, image_set in sets:
                if name in self.sets:
                    raise InputError(f"Two data sets would be named {name!r}. Rename one.")
                self.sets[name] = image_set
        except InputError as error:
            self.errors.append(f"{entry}: {error}")

    def add_task(self, name: str, options: Dataset, info: DatasetInfo, companions: Companions) -> None:
        """Add a train set and its companions, which are either held out of it or read on their own."""
        held = {other: entry for other, entry in companions.items() if entry[0].hold_out}
        self.add(name, self._split(name, options, info, held))
        for other, (other_options, role) in companions.items():
            if other not in held:
                self.add(other, self.whole(other, other_options, replace(info, role=role)))

    def review(self, reviews: Sequence[Review]) -> ImageReviews:
        """Apply the reviews to the sets so far, unless one could not be read."""
        if self.errors:
            return ImageReviews()
        found = find_images(reviews, {name: item.listing for name, item in self.sets.items()}, self.study)
        outcome = apply_reviews(found.samples, self.sets)
        self.sets |= outcome.sets
        return ImageReviews(found, outcome)

    def drop_copies(self, *names: str) -> None:
        """Apply `without_copies` to those of these sets that were read."""
        for name in filter(self.sets.__contains__, names):
            try:
                self.sets[name] = without_copies(name, self.sets[name], self.sets)
            except InputError as error:
                self.errors.append(str(error))

    def whole(self, name: str, options: Dataset, info: DatasetInfo) -> NamedSets:
        """Yield the one set at a path."""
        yield name, self._read(options, info)

    def shifted(self, name: str, options: ShiftedSet, info: DatasetInfo) -> NamedSets:
        """Yield a set for each corruption and severity of a shifted entry, or else its one set."""
        if options.corrupt:
            if (clean := self._to_corrupt(options, info)) is None:
                return  # val's own error is reported
            pairs = itertools.product(options.corrupt, options.severities)
            prefix = CIFAR_STRENGTHS if options.strengths == "cifar-10-c" else ""
            parts = [
                (kind, level, clean.listing.replace(corruption=(prefix + kind, level)))
                for kind, level in pairs
            ]
            skips = clean.skips_undecodable
        else:
            refuse_options(options, ["strengths"], "without `corrupt`")
            options = self._with_defaults(options, info.role)
            parts, skips = list(read_corrupted(options, options.severities)), options.on_error == "skip"
        for kind, level, listing in parts:
            part = replace(
                info,
                exif_rotation=listing.decoding.exif_rotation,
                corruption=listing.corruption[0] if listing.corruption else kind,
                severity=level,
                derived=bool(options.corrupt),
            )
            yield f"{name}/{kind}/{level}", ImageSet(part, listing, skips)
        if not parts:
            image_set = self._read(options, info)
            refuse_options(options, ["severities"], f"for {options.path}, which has none of those severities")
            yield name, image_set

    def _to_corrupt(self, options: ShiftedSet, info: DatasetInfo) -> ImageSet | None:
        """Read the images that `corrupt` starts from: those at the entry's path, or else val's."""
        if options.path:
            return self._read(options, info)
        if val := self.sets.get(VAL):
            report = ReadReport("made from val", val.listing.report.labels_from)
            return _subset(
                val, val.listing.replace(report=report), options, "for a set that is made from val"
            )
        return None

    def _split(self, name: str, options: Dataset, info: DatasetInfo, held: Companions) -> NamedSets:
        """Yield the sets that are held out of a train set, and then the rest of it."""
        columns = sorted({other.group_column for other, _ in held.values() if other.group_column})
        if len(columns) > 1:
            raise InputError(
                f"The sets that are held out of it need one `group_column`, not {abbreviate(columns)}."
            )
        whole = self._read(options.model_copy(update={"group_column": columns[0] if columns else None}), info)
        rest = whole.listing
        for other, (other_options, role) in held.items():
            rest, taken = hold_out(rest, other_options, of=len(whole.listing))
            subset = _subset(whole, taken, other_options, f"for {other}, which is held out of {name}")
            yield other, replace(subset, info=replace(whole.info, role=role))
        yield name, replace(whole, listing=rest)

    def _read(self, options: Dataset, info: DatasetInfo) -> ImageSet:
        options = self._with_defaults(options, info.role)
        listing = read_dataset(options, download=self.download, needs_labels=info.role not in OOD_ROLES)
        refuse_masks(listing, options)
        return ImageSet.of(info, listing, options)

    def _with_defaults(self, options: AnyDataset, role: Role) -> AnyDataset:
        """Fill in the study's reading options. Its label space is only for sets with train's classes."""
        names = set(ReadingOptions.model_fields)
        if role in (*OOD_ROLES, "probe_train", "probe_test") or not options.labelled:
            names.remove("label_space")
        defaults = {name: getattr(self.study, name) for name in names if getattr(options, name) is None}
        return options.model_copy(update=defaults)


def _subset(parent: ImageSet, listing: Listing, options: Dataset, context: str) -> ImageSet:
    """Apply a set's options to images that come from `parent`, and refuse those that concern reading."""
    refuse_options(options, sorted(Dataset.model_fields.keys() - _SUBSET_OPTIONS), context)
    options.refuse_conflicts()
    skips = options.on_error == "skip" if options.on_error else parent.skips_undecodable
    return ImageSet(parent.info, select(exclude(listing, options), options), skips)


def image_readings(sets: Mapping[str, ImageSet]) -> Iterator[Reading]:
    """Describe each entry of the study. The corruptions of one entry count together."""
    for name, members in _by_entry(sets).items():
        listing, report = members[0].listing, _report(members)
        if members[0].info.corruption:
            report = report.replace(format=f"{report.format}, in {pluralise(len(members), 'corrupted set')}")
        yield Reading.of(name, sum(len(member.listing) for member in members), listing.classes.names, report)


def image_notes(sets: Mapping[str, ImageSet]) -> Iterator[str]:
    """Yield the warnings about each set, and then those that concern several."""
    for name, members in _by_entry(sets).items():
        first, notes = members[0], [*_report(members).notes]
        if not first.info.derived:
            notes += content_notes(first.listing, labels_are_used=first.role not in OOD_ROLES)
        yield from (f"{name}: {note}" for note in notes)
    yield from notes_across(sets)


def _by_entry(sets: Mapping[str, ImageSet]) -> dict[str, list[ImageSet]]:
    """Group the sets by the study's entry, which may stand for many corruptions."""
    entries: dict[str, list[ImageSet]] = {}
    for name, image_set in sets.items():
        family = image_set.info.family if image_set.info.corruption else None
        entries.setdefault(family or name, []).append(image_set)
    return entries


def _report(members: Sequence[ImageSet]) -> ReadReport:
    if members[0].info.derived:  # all are made of the same files
        return members[0].listing.report
    return ReadReport.joined([member.listing.report for member in members])
