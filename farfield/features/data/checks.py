"""Signs that a set's labels, folders or images are not what they are taken for."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.fingerprints import cached
from farfield.features.data.labels import FOLDER_SOURCES, lookalikes, to_label
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.names import normalise_name, split_in, valid_text
from farfield.features.data.options import Dataset

_BATCH = re.compile(
    r"(batch|part|shard|chunk|fold|folder|images?|imgs?|data|set)[\W_]*\d*|\d{5,}", re.IGNORECASE
)
_UNLABELLED = re.compile(r"_*(un|no)[\W_]?label+(ed)?|_*unsorted", re.IGNORECASE)
_MISSING = re.compile(r"NA|None|(?i:nan|#?n/a|null|\?)")  # `na` and `none` are ordinary classes
_NOT_PICTURES = {
    *("ground_truth", "groundtruth", "mask", "masks"),
    *("annotations", "labels", "segmentations", "trimaps"),
}
_MASK_ENDINGS = ("_mask.", "-mask.", ".mask.", "_seg.", ".seg.", "_segmentation.", "_Segmentation.", "_gt.")
_CONFIRM = "If they are classes, set `labels_from: top_folder`."
_SAMPLED_IMAGES = 32
_EIGHT_BIT_SUFFIXES = (".jpg", ".jpeg")


def check_spellings(
    raw: Array,
    what: str,
    report: ReadReport,
    lines: Mapping[str, tuple[str, str]] | None = None,
    classes: Sequence[str] | None = None,
) -> ReadReport:
    """Add a fatal warning if two raw labels may be one class, as `Cat` and `cat` or `01` and `1` may.

    `lines` is `Listing.label_lines`. With `classes`, a pair matters only if exactly one of it is among them.
    """
    distinct = dict.fromkeys(raw)
    written = {label: value for value in distinct if (label := to_label(value))}
    pairs = [
        (written[first], written[second])
        for first, second in lookalikes(written)
        if not classes or (first in classes) != (second in classes)
    ]
    # `10.000` is the float 10, but beside `10` it may mean ten thousand.
    pairs += [(text, f"{text}.000") for text in written if text in distinct and f"{text}.000" in distinct]
    if not pairs:
        return report
    first, second = pairs[0]
    problem = f"The labels {first!r} and {second!r} of {what} look like one class."
    if lines and first in lines and second in lines:
        problem = (
            f"{', '.join(lines[second])}: the label {second!r} is spelled {first!r} on {lines[first][1]}."
        )
    remedy = "rename one" if to_label(first) == to_label(second) else f"set `{_confirming_option(report)}`"
    return report.with_label_warning(
        f"{problem} Spell one class one way. If they are two, {remedy}.", fatal=True
    )


def check_missing_labels(listing: Listing, report: ReadReport) -> ReadReport:
    """Add a fatal warning if a table or a label file leaves an image's label empty."""
    missing = listing.labels == ""
    if not missing.any():
        return report
    place = ", ".join(listing.label_lines.get("", ())) or listing.describe(int(missing.argmax()))
    return report.with_label_warning(
        f"{place}: the label is missing, for {pluralise(int(missing.sum()), 'image')} in all. Give each "
        "a class, choose the classes to keep with `classes:`, or set `labelled: false`.",
        fatal=True,
    )


def _is_by_top_folder(report: ReadReport) -> bool:
    return (report.labels_from or "").startswith(FOLDER_SOURCES["top_folder"])


def _confirming_option(report: ReadReport) -> str:
    """Spell the option that confirms a set's labels as they were read."""
    return "labels_from: top_folder" if _is_by_top_folder(report) else "labels_from: label_files"


def look_like_batches(names: Sequence[str]) -> bool:
    """Tell whether all folders are named like `batch3`, `images` or `00017`."""
    return all(_BATCH.fullmatch(name) for name in names)


def check_layout(listing: Listing, options: Dataset) -> ReadReport:
    """Return the listing's report, with a warning for masks, and a fatal one for odd folders or class names.

    `labels_from` confirms them all, and `classes` confirms the folders and names.
    """
    report, names, problems = listing.report, listing.classes.names, list[str]()
    if options.labelled and not (options.labels_from or options.classes):
        if _is_by_top_folder(report):
            problems += _folder_problems(listing.own_paths)
        if len(names) > 1:
            problems += [
                f"{problem} If it is a class, set `{_confirming_option(report)}`."
                for problem in _name_problems(names)
            ]
    if (masks := _mask_warning(listing.own_paths)) and not options.labels_from:
        report = report.with_warning(masks)
    for problem in problems:
        report = report.with_label_warning(problem, fatal=True)
    in_folders = listing.storage == "files" and options.labelled and not names
    if in_folders and len({path.rpartition("/")[0] for path in listing.own_paths}) > 1:
        report = report.with_label_warning(
            "The images have no labels, but lie in several folders. If those are the classes, "
            "set `labels_from: parent_folder`."
        )
    return report


def refuse_masks(listing: Listing, options: Dataset) -> None:
    """Raise `InputError` if masks would be measured as samples, unless an option confirms the set."""
    if options.labelled and not options.labels_from and (masks := _mask_warning(listing.own_paths)):
        confirm = _confirming_option(listing.report) if listing.classes.names else "labelled: false"
        raise InputError(f"{masks} If they are samples, set `{confirm}`.")


def _mask_warning(paths: Array) -> str | None:
    """Warn about images such as `a_mask.png` that lie beside an `a.png`."""
    text = "\n".join(paths)
    for ending in (ending for ending in _MASK_ENDINGS if ending in text):
        stems = {path.rpartition(".")[0] for path in paths}
        if masks := [path for path in paths if ending in path and path.partition(ending)[0] in stems]:
            return (
                f"What looks like masks counts as samples: {abbreviate(masks, 3)}. Leave them out with "
                f"`exclude: '*{ending}*'`."
            )
    return None


def _folder_problems(paths: Array) -> Iterator[str]:
    """Say if the top folders look like splits, one class, initials, domains or batches."""
    folders = {path.rpartition("/")[0] for path in paths} - {""}
    tops = sorted({normalise_name(folder.partition("/")[0]) for folder in folders})
    second_level = {tuple(folder.split("/")[:2]) for folder in folders if "/" in folder}
    shared = [name for name, count in Counter(name for _, name in second_level).items() if count > 1]
    splits = [name for name in tops if split_in(name) or name.lower() in _NOT_PICTURES]
    odd = [name for name in tops if name.lower() in _NOT_PICTURES - {"mask"} or name.startswith("_")]
    listed = abbreviate(tops)
    # One such name among many is a class, as `train` is among vehicles.
    if len(splits) == len(tops) > 0 or (len(splits) > 1 and 2 * len(splits) >= len(tops)):
        yield f"The top folders look like splits: {listed}. Point at one. {_CONFIRM}"
    elif len(tops) == 1 and len(folders) > 1:
        yield (
            f"Everything is one class, {tops[0]!r}. If the classes are inside it, point at it. Otherwise "
            "set `labels_from: top_folder`."
        )
    elif (
        second_level
        and all(len(top) == 1 and name.lower().startswith(top.lower()) for top, name in second_level)
        and tops[0].isalpha()
    ):
        yield (
            f"The top folders look like initials: {listed}. If the classes are inside them, set "
            f"`labels_from: folder_path`. {_CONFIRM}"
        )
    elif len(shared) > 1:
        yield (
            f"The top folders ({listed}) share the subfolders {abbreviate(sorted(shared), 4)}. If those are "
            "the classes, set `labels_from: parent_folder`. Otherwise set `labels_from: top_folder`."
        )
    elif len(tops) > 1 and look_like_batches(tops) and not tops[0].isdigit():
        yield f"The top folders look like batches: {listed}. Set `labelled: false`. {_CONFIRM}"
    elif len(tops) > 1 and odd:
        yield (
            f"{abbreviate(odd)} may not be a class. Leave it out with `exclude: '{odd[0]}/*'`, or "
            "confirm it with `labels_from: top_folder`."
        )


def _name_problems(names: Sequence[str]) -> Iterator[str]:
    """Say if a class name means no label, or several labels."""
    for name in names:
        if _UNLABELLED.fullmatch(name) or _MISSING.fullmatch(name):
            yield (
                f"{name!r} looks like the lack of a label, and not like a class. Name the classes to "
                "keep with `classes:`, or leave its files out with `exclude:`."
            )
    known = set(names)
    listed = [name for name in names if "|" in name or known >= set(re.split(r"\s*[;,]\s*", name)) != {name}]
    # A few such names are classes, as `tiger cat` is beside `tiger` and `cat`.
    spaced = [name for name in names if known >= set(name.split()) != {name}]
    if several := listed or (spaced if 4 * len(spaced) >= len(names) else []):
        yield f"{several[0]!r} looks like several labels. Choose the classes to keep with `classes:`."


def content_notes(listing: Listing, *, labels_are_used: bool) -> Iterator[str]:
    """Warn about one image that is in two classes."""
    if labels_are_used and len(pairs := _in_two_classes(listing.hashes, listing.classes.codes)):
        first, second = map(valid_text, listing.paths[pairs[0]])
        yield (
            f"It has {pluralise(len(pairs), 'pair')} of identical images with different labels, such as "
            f"{first} and {second}."
        )


def _in_two_classes(hashes: Array, codes: Array) -> Array:
    """Find the pairs of rows (n, 2) that have the same hash and different classes."""
    ascending = np.sort(hashes)
    rows = np.flatnonzero(np.isin(hashes, ascending[1:][ascending[1:] == ascending[:-1]]))
    rows = rows[np.lexsort((codes[rows], hashes[rows]))]
    pairs = np.c_[rows[:-1], rows[1:]]
    differ = (hashes[pairs[:, 0]] == hashes[pairs[:, 1]]) & (codes[pairs[:, 0]] != codes[pairs[:, 1]])
    clashes: Array = pairs[differ]
    return clashes


def check_bit_depth(listing: Listing) -> None:
    """Refuse a set whose 16-bit images would come out nearly black, judging by an evenly spaced sample."""
    spaced = np.arange(0, len(listing), max(1, len(listing) // _SAMPLED_IMAGES))
    rows = [row for row in spaced if not listing.paths[row].lower().endswith(_EIGHT_BIT_SUFFIXES)]
    if not rows or isinstance(listing.detail, tuple):  # raw pixels are bytes
        return
    sample, pixel_range = listing.take(np.array(rows)), listing.decoding.pixel_range

    def measure() -> tuple[str | None, Array]:
        from farfield.features.data.decoding import bit_depth_problem, read_bytes  # Pillow is slow to import

        return bit_depth_problem((data for _, data in read_bytes(sample)), pixel_range), np.empty(0)

    if problem := cached(["bit depth", sample.content, pixel_range], "1", measure)[0]:
        raise InputError(problem)
