"""Signs that a set's labels, folders or images are not what they are taken for."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from farfield._utils.arrays import Array
from farfield.errors import abbreviate, pluralise
from farfield.features.data.fingerprints import cached
from farfield.features.data.labels import FOLDER_SOURCES, lookalikes, to_label
from farfield.features.data.listing import LabelWarning, Listing, ReadReport
from farfield.features.data.names import normalise_name, split_in, valid_text
from farfield.features.data.options import Dataset

_BATCH = re.compile(
    r"(batch|part|shard|chunk|fold|folder|images?|imgs?|data|set)[\W_]*\d*|\d{5,}", re.IGNORECASE
)
_UNLABELLED = re.compile(r"_*(un|no)[\W_]?label+(ed)?|_*unsorted", re.IGNORECASE)
_MISSING = {"nan", "na", "n/a", "#n/a", "null", "none", "?"}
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
    source = "top_folder" if _is_by_top_folder(report) else "label_files"
    remedy = "rename one" if to_label(first) == to_label(second) else f"set `labels_from: {source}`"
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


def look_like_batches(names: Sequence[str]) -> bool:
    """Tell whether all folders are named like `batch3`, `images` or `00017`."""
    return all(_BATCH.fullmatch(name) for name in names)


def check_layout(listing: Listing, options: Dataset) -> ReadReport:
    """Return the listing's report, with warnings about masks, odd class names and odd folders."""
    report, names = listing.account, listing.classes.names
    if note := _mask_warning(listing.own_paths):
        report = report.with_warning(note)
    label_warnings = list(_class_warnings(names, options))
    if options.labels_from is None and _is_by_top_folder(report):
        folders = {path.rpartition("/")[0] for path in listing.own_paths} - {""}
        tops = sorted({normalise_name(folder.partition("/")[0]) for folder in folders})
        splits = [name for name in tops if split_in(name) or name.lower() in _NOT_PICTURES]
        # One such name among many is a class, as `train` is among vehicles.
        if len(splits) == len(tops) > 0 or (len(splits) > 1 and 2 * len(splits) >= len(tops)):
            report = report.with_warning(
                f"The top folders look like splits, and are read together: {abbreviate(tops)}. Point "
                f"at one. {_CONFIRM}"
            )
        else:
            label_warnings += _folder_warnings(tops, folders)
    elif (
        not names
        and options.labelled
        and len({path.rpartition("/")[0] for path in listing.own_paths}) > 1
        and listing.storage == "files"
    ):
        label_warnings.append(
            LabelWarning(
                "The images have no labels, but lie in several folders. If those are the classes, "
                "set `labels_from: parent_folder`."
            )
        )
    for warning in label_warnings:
        report = report.with_label_warning(warning.text, fatal=warning.fatal)
    return report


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


def _folder_warnings(tops: Sequence[str], folders: set[str]) -> Iterator[LabelWarning]:
    """Warn if the top folders look like one class, initials, domains or batches."""
    listed = abbreviate(tops)
    second_level = {tuple(folder.split("/")[:2]) for folder in folders if "/" in folder}
    shared = [name for name, count in Counter(name for _, name in second_level).items() if count > 1]
    if len(tops) == 1 and len(folders) > 1:
        yield LabelWarning(
            f"Everything is one class, {tops[0]!r}. If the classes are inside it, point at it."
        )
    elif (
        second_level
        and all(len(top) == 1 and name.lower().startswith(top.lower()) for top, name in second_level)
        and tops[0].isalpha()
    ):
        yield LabelWarning(
            f"The top folders look like initials: {listed}. If the classes are inside them, set "
            f"`labels_from: folder_path`. {_CONFIRM}"
        )
    elif len(shared) > 1:
        yield LabelWarning(
            f"The top folders ({listed}) are the classes, but they share the subfolders "
            f"{abbreviate(sorted(shared), 4)}. If those are the "
            f"classes, set `labels_from: parent_folder`. Otherwise set `labels_from: top_folder`."
        )
    elif len(tops) > 1 and look_like_batches(tops) and not tops[0].isdigit():
        yield LabelWarning(f"The top folders look like batches: {listed}. {_CONFIRM}")
    elif len(tops) > 1 and (
        odd := [name for name in tops if name.lower() in _NOT_PICTURES - {"mask"} or name.startswith("_")]
    ):
        yield LabelWarning(
            f"{abbreviate(odd)} may not be a class. Leave it out with `exclude: '{odd[0]}/*'`, or "
            "confirm it with `labels_from: top_folder`."
        )


def _class_warnings(names: Sequence[str], options: Dataset) -> Iterator[LabelWarning]:
    """Warn about class names that mean no label, or several labels."""
    if options.classes or options.labels_from or len(names) < 2:
        return
    for name in names:
        if _UNLABELLED.fullmatch(name) or name.lower() in _MISSING:
            yield LabelWarning(
                f"{name!r} looks like the lack of a label, and not like a class. Name the classes to "
                "keep with "
                f"`classes:`, or leave its files out with `exclude:`.",
                fatal=bool(_UNLABELLED.fullmatch(name)),
            )
    known = set(names)
    for name in names:
        parts = re.split(r"\s*[|;,]\s*", name) if re.search("[|;,]", name) else name.split()
        if len(parts) > 1 and ("|" in name or known.issuperset(parts)):
            yield LabelWarning(
                f"{name!r} looks like several labels, but counts as a class of its own. Choose the "
                "classes to keep with `classes:`."
            )
            break


def content_notes(listing: Listing, *, labels_are_used: bool) -> Iterator[str]:
    """Warn about dim 16-bit images, and about one image that is in two classes."""
    if listing.decoding.pixel_range is None and (warning := _dimness(listing)):
        yield f"Its {warning}"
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


def _dimness(listing: Listing) -> str | None:
    """Check an evenly spaced sample for 16-bit images that use little of their range."""
    spaced = np.arange(0, len(listing), max(1, len(listing) // _SAMPLED_IMAGES))
    rows = [row for row in spaced if not listing.paths[row].lower().endswith(_EIGHT_BIT_SUFFIXES)]
    if not rows or isinstance(listing.detail, tuple):  # raw pixels are bytes
        return None
    sample = listing.take(np.array(rows))

    def measure() -> tuple[str | None, Array]:
        from farfield.features.data.decoding import dimness_warning, highest_value, read_bytes  # Pillow

        return dimness_warning(max(highest_value(data) or 0 for _, data in read_bytes(sample))), np.empty(0)

    warning: str | None = cached(["dimness", sample.content], "1", measure)[0]
    return warning
