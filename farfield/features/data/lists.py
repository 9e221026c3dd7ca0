"""Reading a list or manifest, and finding the image files that it names."""

import dataclasses
import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from farfield._utils.files import read_text
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.json_tables import JSON_SUFFIXES, parse_json
from farfield.features.data.labels import NO_LABEL, objects, to_label
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.names import is_clutter, is_image, normalise_name
from farfield.features.data.options import Dataset
from farfield.features.data.tables import TableEntries, read_table
from farfield.features.data.text_tables import MAX_LIST_BYTES, parse_text
from farfield.features.data.trees import scan_folder

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", *JSON_SUFFIXES)
TINY_IMAGENET_LIST = "val_annotations.txt"


def read_lists(files: Sequence[str], options: Dataset) -> Listing:
    """List the images that these files name, in their order. Every image must exist."""
    texts = (read_text(file, max_bytes=MAX_LIST_BYTES) for file in files)
    entries = (parse_list(file, text, options) for file, text in zip(files, texts, strict=True))
    return Listing.joined([locate(part, options) for part in entries])


def parse_list(file: str, text: str, options: Dataset) -> TableEntries:
    """Parse the text of any kind of list or manifest, and choose its columns and rows."""
    if file.lower().endswith(JSON_SUFFIXES):
        return read_table(parse_json(file, text), options)
    return read_table(parse_text(file, text, options, _root(file, options)), options)


def posix_path(path: str) -> str:
    """Spell a listed path with forward slashes, and without a leading `./`."""
    return path.replace("\\", "/").removeprefix("./")


def locate(entries: TableEntries, options: Dataset) -> Listing:
    """Find each entry's file under the root. Raise `InputError` with all those that are missing."""
    entries = dataclasses.replace(entries, paths=list(map(posix_path, entries.paths)))
    root, report = _root(entries.file, options), entries.report
    prefix = f"{root}/"
    files = [_existing(path if path.startswith("/") else prefix + path) for path in entries.paths]
    if not all(files):
        files, report = _search(entries, files, root, anywhere=bool(options.root))
    if len(set(files)) < len(files):
        report = _report_repeats(entries, files, report)
    paths = [normalise_name(path.removeprefix(prefix)) for path in entries.paths]
    groups = None if entries.groups is None else objects(entries.groups)
    listing = Listing.of_files(paths, entries.labels, files, report)
    return listing.replace(groups=groups, label_lines=entries.label_lines())


def _root(file: str, options: Dataset) -> str:
    images = "/images" if Path(file).name == TINY_IMAGENET_LIST else ""
    return options.root or f"{Path(file).parent}{images}"


def _existing(file: str) -> str:
    """Return the file under whichever spelling of its accents exists, or an empty string."""
    if os.path.isfile(file):  # noqa: PTH113 (much faster than Path, a million times over)
        return file
    if file.isascii():
        return ""
    spellings = (unicodedata.normalize(form, file) for form in ("NFC", "NFD"))
    return next(filter(os.path.isfile, spellings), "")


def _search(
    entries: TableEntries, files: Sequence[str], root: str, *, anywhere: bool
) -> tuple[list[str], ReadReport]:
    """Fill in the `files` that are empty, because they are not where their paths say.

    A path may lack its suffix, or start at the root with a slash. If no image is found that way, and
    `anywhere` is true, bare names are sought in every folder under the root.
    """
    file, paths, report = entries.file, entries.paths, entries.report
    by_folder: dict[str, dict[str, list[str]]] = {}

    def matches(path: str) -> list[str]:
        for start in ("", root) if path.startswith("/") else (f"{root}/",):
            folder, name = posixpath.split(start + path)
            if folder not in by_folder:
                by_folder[folder] = _by_name(folder, _names_in(folder))
            if candidates := by_folder[folder].get(normalise_name(name)):
                return candidates
        return []

    candidates = [[known] if known else matches(path) for path, known in zip(paths, files, strict=True)]
    if anywhere and not any(candidates) and "/" not in paths[0] and Path(root).is_dir():
        everywhere = _by_name(root, scan_folder(root).images)
        candidates = [everywhere.get(normalise_name(path), []) for path in paths]
        report = report.with_warning(
            f"The images of {Path(file).name} were found by name in the folders under {Path(root).name}."
        )
    for row, found in enumerate(candidates):
        if len(found) > 1:
            raise InputError(
                f"{file}, {entries.line(row)}: {paths[row]} could be any of {abbreviate(sorted(found), 3)}. "
                "Give its whole path with its suffix, or narrow `root:`."
            )
    if missing := [row for row, found in enumerate(candidates) if not found]:
        advice = _advice(paths[0], root) if len(missing) == len(paths) else ""
        if missing == [0] and len(paths) > 1 and not is_image(paths[0]):
            advice = " If that line is a header, name its columns with `path_column:` and `label_column:`."
        lines = [f"{entries.line(row)}: {paths[row][:200]}" for row in missing]
        listed = abbreviate(lines, 5 if advice else 200, "\n  ")
        raise InputError(
            f"{file} names {pluralise(len(missing), 'missing file')}, sought in {root}.{advice}\n  {listed}"
        )
    return [found[0] for found in candidates], report


def _names_in(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not is_clutter(name)]  # noqa: PTH208 (faster)
    except (OSError, ValueError):
        return []


def _by_name(folder: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """Index the images among `paths` by their names, with and without the suffix."""
    images = defaultdict(list)
    for path in filter(is_image, paths):
        name = normalise_name(posixpath.basename(path))
        images[name].append(f"{folder}/{path}")
        images[name.rpartition(".")[0]].append(f"{folder}/{path}")
    return images


def _advice(path: str, root: str) -> str:
    """Suggest why none of a list's files exist, from its first path."""
    if "://" in path:
        return " These are addresses: download the images, and list their files."
    if not Path(root).is_dir():
        return " That folder does not exist. Set `root:` to the folder where the paths start."
    folder, name = posixpath.split(path.lstrip("/"))
    parent = str(Path(root).parent)
    nearby = [
        parent,
        *(f"{start}/{item}" for start in (root, parent) for item in sorted(_names_in(start))[:50]),
    ]
    for start in nearby:
        if any(
            name in (item, item.rpartition(".")[0])
            for item in filter(is_image, _names_in(f"{start}/{folder}"))
        ):
            return f" Set `root:` to the folder where its paths start, which seems to be {start}."
    if twin := next(
        (item for item in _names_in(f"{root}/{folder}") if _stem(item) == _stem(name) and is_image(item)),
        None,
    ):
        return f" The folder has {twin}, which differs in its suffix or its letter case."
    if is_image(name):
        return " Set `root:` to the folder where its paths start."
    return (
        " No image has such a name, with any suffix. If another column holds the "
        "paths, name it with `path_column:`; if they start elsewhere, set `root:`."
    )


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].lower()


def _report_repeats(entries: TableEntries, files: Sequence[str], report: ReadReport) -> ReadReport:
    """Warn about images that are listed twice. Two labels for one image are fatal."""
    first_rows: dict[str, int] = {}
    repeats = [row for row, file in enumerate(files) if first_rows.setdefault(file, row) != row]
    for row in repeats:
        first = first_rows[files[row]]
        label, first_label = (to_label(entries.labels[at]) or NO_LABEL for at in (row, first))
        if label != first_label:
            report = report.with_label_warning(
                f"{entries.file}, {entries.line(row)}: {entries.paths[row]} has the label {label!r}, but "
                f"{first_label!r} on {entries.line(first)}. An image has one class: keep one of its rows, "
                "choose them with `where:`, or set `labelled: false`.",
                fatal=True,
            )
            break
    return report.with_warning(
        f"{Path(entries.file).name} repeats an image on {pluralise(len(repeats), entries.unit)}, and each "
        f"counts as a sample: {abbreviate([entries.paths[row] for row in repeats], 3)}."
    )
