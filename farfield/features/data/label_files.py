"""Labels that lie among the images: a metadata file for a folder, or a small file beside each image."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farfield._utils.arrays import Array
from farfield.errors import InputError, abbreviate
from farfield.features.data.accounting import Account
from farfield.features.data.columns import LABEL_COLUMNS, choose_column
from farfield.features.data.layouts import FOLDER_SOURCES, folder_labels, look_like_batches
from farfield.features.data.listing import class_name, label_text
from farfield.features.data.lists import parse_list
from farfield.features.data.options import Dataset

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
SIDECAR_SUFFIXES = (".cls", ".json")
MOST_SIDECAR_BYTES = 1 << 20


@dataclass(frozen=True)
class FileLabels:
    """The label of each image, by the label `files`, which messages call `source`."""

    labels: Sequence[str | None]
    source: str
    files: Sequence[str]


def is_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower() in METADATA_NAMES


def sidecar_label(name: str, data: bytes, label_column: str | None) -> str | None:
    """The label in a `.cls` file, or in a field of a `.json` file."""
    text = data.decode("utf-8-sig", errors="replace").strip()
    if not name.endswith(".json"):
        return class_name(text) or None
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    column = choose_column(name, list(fields), label_column, LABEL_COLUMNS, "label_column")
    value = None if column is None else list(fields.values())[column]
    if isinstance(value, float):
        return label_text(value) if value.is_integer() else None
    return (
        class_name(str(value).encode(errors="replace").decode()) or None
        if isinstance(value, str | int)
        else None
    )


def parse_metadata(path: str, text: str, options: Dataset) -> dict[str, str | None] | str:
    """The labels in a metadata file by image path, or else why it gives none."""
    folder = posixpath.dirname(path)
    try:
        manifest = parse_list(path, text, Dataset(label_column=options.label_column))
    except InputError as error:
        if options.label_column or options.labels_from == "label_files":
            raise
        return str(error)
    labels: dict[str, str | None] = {}
    for row in manifest.rows:
        image = class_name(posixpath.normpath(posixpath.join(folder, row.path)))
        if labels.setdefault(image, row.label) != row.label:
            return f"{path} gives {row.path} two labels."
    return labels if any(labels.values()) else f"{path} has no labels."


def metadata_labels(
    images: Sequence[str] | Array, parsed: Mapping[str, dict[str, str | None] | str], account: Account
) -> tuple[FileLabels | None, Account]:
    """Match the rows of parsed metadata files with the images."""
    usable = {path: labels for path, labels in parsed.items() if isinstance(labels, dict)}
    for fault in parsed.values():
        if isinstance(fault, str):
            account = account.doubting(f"A metadata file is not used. {fault}")
    by_image = {image: label for labels in usable.values() for image, label in labels.items()}
    names = [class_name(image) for image in images] if by_image else []
    labels = [by_image.get(name) for name in names]
    if not any(labels):
        return None, account
    absent = sorted(by_image.keys() - set(names))
    account = account.leaving_out("row", absent, "in the metadata but without an image", warn=True)
    return FileLabels(labels, abbreviate(list(usable), 3), list(usable)), account


def choose_labels(
    images: Sequence[str] | Array, from_files: FileLabels | None, options: Dataset, account: Account
) -> tuple[Sequence[str | None], Sequence[str], Account]:
    """Decide between the folders and the label files. Returns the labels and the files that were used."""
    source = options.labels_from if options.labels_from in FOLDER_SOURCES else "top_folder"
    by_folder = folder_labels(images, source or "top_folder")
    folders = sorted(filter(None, set(by_folder)))
    files_are_asked = options.labels_from == "label_files" or bool(options.label_column)
    if from_files is None and files_are_asked and options.labelled:
        option = "label_column" if options.label_column else "labels_from"
        raise InputError(
            f"`{option}:` has no meaning for {options.path}, which has no labels in a "
            f"{' or '.join(METADATA_NAMES)}, "
            "or in a .json or .cls file beside each image. Remove it, or give a manifest as the path."
        )
    if from_files and options.labels_from not in FOLDER_SOURCES:
        agree = bool(folders) and same_classes(by_folder, from_files.labels)
        if (
            files_are_asked
            or not folders
            or (not agree and (len(folders) == 1 or look_like_batches(folders)))
        ):
            account = account.replace(labels_from=from_files.source, label_files=len(from_files.files))
            return from_files.labels, from_files.files, account
        if agree:
            account = account.replace(
                labels_from=f"{FOLDER_SOURCES['top_folder']}, as in {from_files.source}",
                label_files=len(from_files.files),
            )
            return by_folder, from_files.files, account
        account = account.doubting(
            f"The folders of {options.path} ({abbreviate(folders, 4)}) divide its images otherwise "
            "than the labels in "
            f"{from_files.source} ({abbreviate(sorted(filter(None, set(from_files.labels))), 4)}). "
            "Choose with "
            "`labels_from: label_files` or `labels_from: top_folder`.",
            fatal=True,
        )
    return (
        by_folder,
        (),
        account.replace(labels_from=FOLDER_SOURCES[source or "top_folder"] if folders else None),
    )


def same_classes(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """Whether two labellings group the images alike, where the second gives a label."""
    pairs = {pair for pair in zip(first, second, strict=True) if pair[1] is not None}
    return len(pairs) == len({name for name, _ in pairs}) == len({name for _, name in pairs})
