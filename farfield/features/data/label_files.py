"""Labels that lie among a tree's images: in a metadata file, or in a sidecar file beside each image."""

import json
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farfield._utils.files import decode_text
from farfield.errors import InputError, abbreviate
from farfield.features.data.labels import FOLDER_SOURCES, to_label
from farfield.features.data.listing import ReadReport
from farfield.features.data.lists import parse_list, posix_path
from farfield.features.data.names import LABEL_COLUMNS, choose_column, normalise_name
from farfield.features.data.options import Dataset
from farfield.features.data.tables import SEVERAL, cell_text
from farfield.features.data.text_tables import MAX_LIST_BYTES
from farfield.features.data.trees import ArchiveTree, FileTree

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
SIDECAR_SUFFIXES = (".cls", ".json")
_MAX_SIDECAR_BYTES = 1 << 20

Sidecars = Mapping[str, Sequence[str]]
"""The raw label in each sidecar, once for each time that the tree holds that name. It may be empty."""
Metadata = Mapping[str, Mapping[str, str] | str]
"""For each metadata file, the raw labels by image path, or else the reason why it cannot be read."""


@dataclass(frozen=True)
class FileLabels:
    """The raw `labels` that label `files` give some images. `source` describes those files in messages."""

    labels: Sequence[str]
    source: str
    files: Sequence[str]
    are_sidecars: bool = False


def split_sample_name(path: str) -> tuple[str, str]:
    """Split a path into its WebDataset key and field: `a/s1.input.jpg` gives `a/s1` and `input.jpg`."""
    folder, slash, name = path.rpartition("/")
    stem, _, field = name.partition(".")
    return folder + slash + stem, field


def find_label_files(tree: FileTree, options: Dataset) -> list[str]:
    """Name the metadata files, and the sidecars that share their key with an image, within `subfolder`."""
    if options.labels_from in FOLDER_SOURCES:
        return []
    suffixes = (".json",) if options.label_column else SIDECAR_SUFFIXES
    sidecars = {name for name in tree.others if name.endswith(suffixes)}
    keys = {split_sample_name(image)[0] for image in tree.images} if sidecars else set()
    beside = {name for name in sidecars if split_sample_name(name)[0] in keys}
    names, prefix = sorted(beside.union(filter(_is_metadata, tree.others))), options.subfolder_prefix
    above = {name for name in names if _is_metadata(name) and prefix.startswith(name[: name.rfind("/") + 1])}
    return [name for name in names if name.startswith(prefix) or name in above]


def parse_label_files(
    tree: FileTree, names: Sequence[str], options: Dataset
) -> tuple[Metadata, Sidecars, str | None]:
    """Parse the files that `find_label_files` named. Also say why the sidecars are ambiguous, if they are."""
    metadata = {
        name: _parse_metadata(name, data, options)
        for name, data in tree.read(list(filter(_is_metadata, names)), MAX_LIST_BYTES)
    }
    sidecars, ambiguity = defaultdict(list), None
    for name, data in tree.read([name for name in names if not _is_metadata(name)], _MAX_SIDECAR_BYTES):
        try:
            sidecars[name].append(_parse_sidecar(f"{tree.location}/{name}", data, options.label_column))
        except InputError as error:
            if options.label_column:
                raise
            ambiguity = ambiguity or str(error)
    return metadata, dict(sidecars), ambiguity


def match_label_files(
    tree: FileTree, images: Sequence[str], metadata: Metadata, sidecars: Sidecars, ambiguity: str | None
) -> tuple[list[int], FileLabels | None, ReadReport]:
    """Give the images of one tree their labels.

    Return the positions of the images that are samples, their labels if the files give any, and a report.
    Sidecars outrank metadata in an archive, as in WebDataset. In a folder, metadata comes first.
    """
    matched = _match_sidecars(images, sidecars)
    by_row, report = _labels_by_occurrence(tree.location, images, matched, sidecars)
    if ambiguity:
        report = report.with_label_warning(ambiguity, fatal=True)
    rows, labels = list(by_row), None
    used = sorted(set(filter(None, matched)))
    if not (used and isinstance(tree, ArchiveTree)):
        labels, report = _match_metadata([images[row] for row in rows], metadata, report)
    if used and labels is None:
        suffixes = " or ".join(sorted({posixpath.splitext(name)[1] for name in used}))
        files = [name for name in used for _ in sidecars[name]]
        labels = FileLabels(list(by_row.values()), f"the {suffixes} file beside each image", files, True)
    return rows, labels, report


def _is_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower() in METADATA_NAMES


def _parse_metadata(name: str, data: bytes, options: Dataset) -> dict[str, str] | str:
    """Return the raw labels by image path, or else the reason why this file cannot be read."""
    try:
        return _metadata_labels(name, decode_text(data, name), options.label_column)
    except InputError as error:
        if options.label_column or options.labels_from == "label_files":
            raise
        return str(error)


def _metadata_labels(name: str, text: str, label_column: str | None) -> dict[str, str]:
    entries = parse_list(name, text, Dataset(label_column=label_column))
    entries.report.check_labels(labels_are_used=True)
    folder = posixpath.dirname(name)
    labels: dict[str, str] = {}
    for path, label in zip(entries.paths, entries.labels, strict=True):
        image = normalise_name(posixpath.normpath(posixpath.join(folder, posix_path(path))))
        if label == SEVERAL or (image in labels and to_label(labels[image]) != to_label(label)):
            raise InputError(
                f"{name} gives {image} two labels. Keep one of its rows, or set `labelled: false`."
            )
        labels[image] = label
    return labels if any(map(to_label, set(labels.values()))) else {}


def _match_metadata(
    images: Sequence[str], metadata: Metadata, report: ReadReport
) -> tuple[FileLabels | None, ReadReport]:
    by_image: dict[str, str] = {}
    used = []
    for name, content in metadata.items():
        if isinstance(content, str):
            report = report.with_label_warning(f"A metadata file is not used. {content}")
        elif content:
            by_image |= content
            used.append(name)
    names = [normalise_name(image) for image in images] if by_image else []
    labels = [by_image.get(name, "") for name in names]
    if not any(labels):
        return None, report
    absent = sorted(by_image.keys() - set(names))
    report = report.with_left_out("row", absent, "in the metadata but without an image", warn=True)
    return FileLabels(labels, abbreviate(used, 3), used), report


def _parse_sidecar(name: str, data: bytes, label_column: str | None) -> str:
    """Return the raw label in a `.cls` file or in a field of a `.json` file, or an empty string."""
    text = data.decode("utf-8-sig", errors="replace").strip()
    if not name.endswith(".json"):
        return text
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return ""
    if not isinstance(record, dict):
        return ""
    at = choose_column(name, list(record), label_column, LABEL_COLUMNS, "label_column")
    cell = "" if at is None else cell_text(list(record.values())[at])
    return "" if cell == SEVERAL else cell


def _match_sidecars(images: Sequence[str], sidecars: Sidecars) -> list[str | None]:
    """Find each image's sidecar: the one with its name, or else the only one with its key."""
    labelled = {name for name, labels in sidecars.items() if any(labels)}
    if not labelled:
        return [None] * len(images)
    stems = {posixpath.splitext(image)[0] for image in images}
    by_key = defaultdict(list)
    for name in labelled:
        stem, suffix = posixpath.splitext(name)
        key = split_sample_name(name)[0]
        if stem == key or stem not in stems:  # not the file of another image, as `cat.1.cls` is
            by_key[key, suffix].append(name)

    def sidecar_of(image: str) -> str | None:
        for suffix in SIDECAR_SUFFIXES:
            for name in (posixpath.splitext(image)[0] + suffix, image + suffix):
                if name in labelled:
                    return name
        for suffix in SIDECAR_SUFFIXES:
            if len(names := by_key.get((split_sample_name(image)[0], suffix), [])) == 1:
                return names[0]
        return None

    return [sidecar_of(image) for image in images]


def _labels_by_occurrence(
    file: str,
    images: Sequence[str],
    label_files: Sequence[str | None],
    sidecars: Sidecars,
) -> tuple[dict[int, str], ReadReport]:
    """Return the sidecar label of each image that is a sample, by its position.

    A name may recur in an archive. If its sidecar recurs as often, each is a sample. Otherwise the last
    replaces the others, as it does when the archive is unpacked.
    """
    totals, seen, report = Counter(images), Counter[str](), ReadReport()
    labels: dict[int, str] = {}
    replaced, repeated = [], []
    for index, (image, label_file) in enumerate(zip(images, label_files, strict=True)):
        given = sidecars[label_file] if label_file else [""]
        seen[image] += 1
        if len(given) == totals[image]:
            labels[index] = given[seen[image] - 1]
            repeated += [image] if seen[image] > 1 else []
        elif seen[image] == totals[image]:
            labels[index] = given[-1]
            if len(set(given)) > 1:
                report = report.with_label_warning(
                    f"{file} holds {label_file} several times, with different labels. Give each "
                    "sample its own key.",
                    fatal=True,
                )
        else:
            replaced.append(image)
    if repeated:
        report = report.with_warning(
            "Some samples have the same key as another. Each is read, with its own label."
        )
    return labels, report.with_left_out(
        "file", replaced, "replaced by a later one of the same name", warn=True
    )
