"""Reading all of a study's image sets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from farfield.errors import InputError, counted, some
from farfield.features.datasets.corrupted import read_corrupted
from farfield.features.datasets.formats import read_dataset
from farfield.features.datasets.listing import Listing
from farfield.features.datasets.options import Dataset, ReadingOptions
from farfield.features.datasets.selection import hold_out, select
from farfield.features.fingerprints import find_rows
from farfield.names import CALIBRATION, TRAIN, VAL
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


def read_image_sets(study: Study, *, download: bool) -> dict[str, ImageSet]:
    """Every set by name. The faults of all sets are reported together."""
    assert study.train and study.val
    sets: dict[str, ImageSet] = {}
    faults = []

    def filled(options: Options) -> Options:
        unset = [name for name in ReadingOptions.model_fields if getattr(options, name) is None]
        return options.model_copy(update={name: getattr(study, name) for name in unset})

    def read(name: str, options: Dataset, role: Role, **about: Any) -> ImageSet:
        try:
            # An OOD set's labels are its own, and have nothing to do with the study's label space.
            options = filled(options).model_copy(
                update={"label_space": options.label_space} if role == "ood" else {}
            )
            return ImageSet(role, read_dataset(options, download=download), options.on_error == "skip", about)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def with_splits(
        name: str, options: Dataset, role: Role, others: Mapping[str, tuple[Dataset, Role]], **about: Any
    ) -> Found:
        column = next((other.group_column for other, _ in others.values() if other.group_column), None)
        whole = read(name, options.model_copy(update={"group_column": column}), role, **about)
        rest = whole.listing
        for other_name, (other, other_role) in others.items():
            if other.hold_out:
                rest, held = hold_out(rest, other, of=len(whole.listing))
                yield (
                    other_name,
                    ImageSet(other_role, select(held, other).but(notes=()), whole.skips_undecodable, about),
                )
        yield name, ImageSet(role, rest, whole.skips_undecodable, about)

    def shifted(name: str, options: ShiftedSet) -> Found:
        skips = filled(options).on_error == "skip"
        if options.corrupt and (options.path or VAL in sets):
            base = (
                read(name, options, "shifted").listing if options.path else select(sets[VAL].listing, options)
            )
            parts = [
                (kind, level, base.but(corruption=(kind, level), notes=()))
                for kind in options.corrupt
                for level in options.severities
            ]
            skips = skips or (not options.path and sets[VAL].skips_undecodable)
        else:
            parts = list(read_corrupted(filled(options), options.severities)) if options.path else []
        for kind, level, listing in parts:
            about = {"family": name, "corruption": kind, "severity": level, "derived": bool(options.corrupt)}
            yield f"{name}/{kind}/{level}", ImageSet("shifted", listing, skips, about)
        if options.path and not parts:
            yield name, read(name, options, "shifted", family=name)

    def gather(found: Callable[..., Any], *arguments: Any, **about: Any) -> None:
        try:
            result = found(*arguments, **about)
            for name, image_set in [(arguments[0], result)] if isinstance(result, ImageSet) else result:
                if sets.setdefault(name, image_set) is not image_set:
                    raise InputError(f"Two data sets would be named {name!r}. Rename one.")
        except InputError as error:
            faults.append(str(error))

    def gather_task(
        name: str, options: Dataset, role: Role, others: Mapping[str, tuple[Dataset, Role]], **about: Any
    ) -> None:
        gather(with_splits, name, options, role, others, **about)
        for other_name, (other, other_role) in others.items():
            if other.path:
                gather(read, other_name, other, other_role, **about)

    held: dict[str, tuple[Dataset, Role]] = {VAL: (study.val, "val")}
    if study.calibration:
        held[CALIBRATION] = (study.calibration, "calibration")
    gather_task(TRAIN, study.train, "train", held)
    for name, ood in study.ood.items():
        gather(read, name, ood, "ood", group=ood.group)
    for name, shift in study.shifted.items():
        gather(shifted, name, shift)
    for name, probe in study.probes.items():
        tests: dict[str, tuple[Dataset, Role]] = {
            f"{name}/{n}": (test, "probe_test") for n, test in probe.test.items()
        }
        gather_task(f"{name}/{TRAIN}", probe.train, "probe_train", tests, family=name)
    if faults:
        raise InputError("\n".join(faults))
    return {name: sets[name] for name in sorted(sets, key=lambda name: (name != TRAIN, name != VAL))}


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
                    f"{second} and {first} share {counted(len(rows), 'identical image')}, which biases every "
                    f"metric: {some(examples)}{', ...' * (len(rows) > 2)}."
                )
