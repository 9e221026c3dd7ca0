"""Parsing JSON into a `Table`: lines or lists of records, COCO, and mappings between images and classes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from farfield.errors import InputError, abbreviate
from farfield.features.data.listing import ReadReport
from farfield.features.data.names import is_image, split_in
from farfield.features.data.tables import Table, cell_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
Record = dict[str, Any]


def parse_json(file: str, text: str) -> Table:
    """Parse a JSON or JSON Lines manifest."""
    if not file.lower().endswith(".json") and not re.match(r"\s*\[\s*\{", text):
        return _json_lines(file, text)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if "Extra data" in str(error):  # pandas and Hugging Face write JSON Lines under this suffix too
            return _json_lines(file, text)
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    if isinstance(content, dict) and "images" in content and "categories" in content:
        return _coco(file, content)
    records = _records(file, content)
    return _table(file, records, range(1, len(records) + 1), ReadReport("JSON manifest"), "row")


def _json_lines(file: str, text: str) -> Table:
    records, numbers = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records.append(json.loads(line))
            except (ValueError, RecursionError):
                raise InputError(
                    f"{file}, line {number}: expected a JSON object, not {line[:80]!r}."
                ) from None
            numbers.append(number)
    return _table(file, records, numbers, ReadReport("JSON Lines manifest"), "line")


def _table(file: str, entries: Sequence[Any], numbers: Sequence[int], report: ReadReport, unit: str) -> Table:
    records = [
        _record(entry, f"{file}, {unit} {number}") for entry, number in zip(entries, numbers, strict=True)
    ]
    names = list(dict.fromkeys(name for record in records for name in record)) or ["path"]
    cells = [[cell_text(record.get(name)) for name in names] for record in records]
    return Table.of_rows(file, names, cells, numbers, report, unit)


def _record(entry: Any, place: str) -> Record:
    """Convert an object, a bare path, `[path, label]` or a longer list to a record.

    The values in a longer list are named by their positions from 1, for `label_column` to choose from.
    """
    if isinstance(entry, dict):
        return entry
    if isinstance(entry, str):
        return {"path": entry}
    if isinstance(entry, list) and len(entry) > 1 and isinstance(entry[0], str):
        if len(entry) == 2:
            return {"path": entry[0], "label": entry[1]}
        return {"path": entry[0]} | {str(number): value for number, value in enumerate(entry[1:], 2)}
    raise InputError(f"{place}: expected an object with an image's path, not {json.dumps(entry)[:80]}.")


def _records(file: str, content: Any) -> list[Any]:
    """List the entries of a document that holds records, labels by path, or paths by split or by class."""
    if isinstance(content, list):
        return content
    if isinstance(content, dict) and content:
        if all(map(is_image, content)):
            return [
                {"path": path, **(value if isinstance(value, dict) else {"label": value})}
                for path, value in content.items()
            ]
        if all(isinstance(value, list) for value in content.values()):
            pairs = [(key, entry) for key, entries in content.items() for entry in entries]
            if all(map(split_in, content)):
                return [{**_record(entry, file), "split": split} for split, entry in pairs]
            if len(content) == 1:
                return [entry for _, entry in pairs]
            is_by_column = any(name in content for name in ("labels", "label", "images", "paths", "classes"))
            if not is_by_column and all(isinstance(entry, str) for _, entry in pairs):
                return [[path, label] for label, path in pairs]
    keys = f" Its keys are {abbreviate(list(content))}." if isinstance(content, dict) and content else ""
    raise InputError(
        f"Cannot tell how {file} lists images.{keys} Give a list of objects with `path` and `label`, "
        "COCO's format, or a CSV file."
    )


def _coco(file: str, content: Record) -> Table:
    """Make a row for each COCO image, whose annotations must agree on its class."""
    try:
        names = {category["id"]: cell_text(category["name"]) for category in content["categories"]}
        classes: dict[Any, set[str]] = {image["id"]: set() for image in content["images"]}
        strays = []
        for annotation in content.get("annotations") or ():
            if annotation["image_id"] not in classes:
                strays.append(f"image_id {annotation['image_id']}")
            elif annotation["category_id"] not in names:
                raise InputError(
                    f"{file} has an annotation in the category {annotation['category_id']!r}, which "
                    "it does not define."
                )
            else:
                classes[annotation["image_id"]].add(names[annotation["category_id"]])
        paths = {image["id"]: image["file_name"] for image in content["images"]}
    except (KeyError, TypeError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else "an entry is not an object"
        raise InputError(f"{file} looks like COCO's format, but {cause}.") from None
    if len(paths) < len(content["images"]):
        raise InputError(f"{file} gives the same id to several images.")
    report = ReadReport("COCO JSON").with_left_out("annotation", strays, "of no listed image", warn=True)
    if mixed := [key for key, labels in classes.items() if len(labels) > 1]:
        report = report.with_label_warning(
            f"{file} puts {len(mixed):,} images in several classes, such as {paths[mixed[0]]} in "
            f"{abbreviate(sorted(classes[mixed[0]]))}. An image has one class: keep one, or set "
            "`labelled: false`.",
            fatal=True,
        )
    used = set().union(*classes.values())
    if len(set(names.values())) < len(names):
        repeated = sorted(name for name in used if list(names.values()).count(name) > 1)
        if repeated:
            report = report.with_label_warning(
                f"Several categories are named {abbreviate(repeated)}, and are read as one class."
            )
    labels = {key: min(labels) if len(labels) == 1 else -1 for key, labels in classes.items()}
    records = [{**image, "label": labels[image["id"]]} for image in content["images"]]
    return _table(file, records, range(1, len(records) + 1), report, "row")
