"""Lists and manifests: parsing one by its kind, and finding the files that it names."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from farfield._utils.files import read_text
from farfield.errors import InputError, abbreviate, pluralise
from farfield.features.data.accounting import Account
from farfield.features.data.delimited import parse_delimited
from farfield.features.data.json_tables import JSON_SUFFIXES, parse_json
from farfield.features.data.listing import Listing, class_name, is_clutter, is_image, objects
from farfield.features.data.naming import same_name_twice
from farfield.features.data.options import Dataset
from farfield.features.data.plain_lists import MOST_LIST_BYTES, parse_numbered, parse_plain
from farfield.features.data.tables import Manifest, Row, read_table
from farfield.features.data.trees import walk

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", *JSON_SUFFIXES)


def read_list(file: str, options: Dataset) -> Listing:
    """The images that a list names, in its order. Every one must exist."""
    manifest = parse_list(file, read_text(file, max_bytes=MOST_LIST_BYTES), options)
    return locate(file, manifest, options)


def parse_list(file: str, text: str, options: Dataset) -> Manifest:
    """A list's rows, whichever kind of list it is."""
    if file.lower().endswith(JSON_SUFFIXES):
        return read_table(parse_json(file, text), options)
    if table := parse_delimited(file, text, options) or parse_numbered(file, text, _root(file, options)):
        return read_table(table, options)
    if options.where or options.group_column or options.label_column or options.path_column:
        raise InputError(
            f"{file} has no header with those columns. Add one, or choose the columns by number, as in "
            "`path_column: 1, label_column: 2`."
        )
    return parse_plain(file, text)


def locate(file: str, manifest: Manifest, options: Dataset) -> Listing:
    """Find each row's file, under the root."""
    rows, account, root = manifest.rows, manifest.account, _root(file, options)
    files = [_existing(row.path if row.path.startswith("/") else f"{root}/{row.path}") for row in rows]
    if not all(files):
        files, account = _search(file, manifest, files, root, anywhere=bool(options.root))
    prefix = f"{root}/"
    paths = [class_name(row.path.removeprefix(prefix)) for row in rows]
    account = _account_for_spellings(file, manifest, account)
    if len(set(files)) < len(files):
        account = _account_for_repeats(file, manifest, files, account)
    listing = Listing.of_files(paths, [row.label for row in rows], files, account)
    return listing.replace(groups=objects(row.group for row in rows) if options.group_column else None)


def _root(file: str, options: Dataset) -> str:
    images = "/images" if Path(file).name == "val_annotations.txt" else ""
    return options.root or f"{Path(file).parent}{images}"


def _existing(file: str) -> str:
    """The file under whichever spelling of its accents exists, or nothing."""
    if os.path.isfile(file):  # noqa: PTH113 (much faster than Path, a million times over)
        return file
    if file.isascii():
        return ""
    spellings = (unicodedata.normalize(form, file) for form in ("NFC", "NFD"))
    return next(filter(os.path.isfile, spellings), "")


def _search(
    file: str, manifest: Manifest, files: Sequence[str], root: str, *, anywhere: bool
) -> tuple[list[str], Account]:
    """Find the files that are not where their paths say.

    A path may lack its suffix, or start at the root with a slash. If that finds none, and the root was
    given, bare names are sought `anywhere` under it.
    """
    rows, account = manifest.rows, manifest.account
    by_folder: dict[str, dict[str, list[str]]] = {}

    def matches(path: str) -> list[str]:
        for start in ("", root) if path.startswith("/") else (f"{root}/",):
            folder, name = posixpath.split(start + path)
            if folder not in by_folder:
                by_folder[folder] = _by_name(folder, _names_in(folder))
            if candidates := by_folder[folder].get(class_name(name)):
                return candidates
        return []

    candidates = [[known] if known else matches(row.path) for row, known in zip(rows, files, strict=True)]
    if anywhere and not any(candidates) and "/" not in rows[0].path and Path(root).is_dir():
        everywhere = _by_name(root, list(walk(root)))
        candidates = [everywhere.get(class_name(row.path), []) for row in rows]
        account = account.assuming(
            f"The images of {Path(file).name} were found by name in the folders under {Path(root).name}."
        )
    for row, several in zip(rows, candidates, strict=True):
        if len(several) > 1:
            raise InputError(
                f"{file}, {manifest.unit} {row.number}: {row.path} could be any of "
                f"{abbreviate(sorted(several), 3)}. "
                "Give its whole path with its suffix, or narrow `root:`."
            )
    if missing := [row for row, several in zip(rows, candidates, strict=True) if not several]:
        advice = _advice(missing[0], root) if len(missing) == len(rows) else ""
        if missing == [rows[0]] and len(rows) > 1 and not is_image(rows[0].path):
            advice = " If that line is a header, name its columns with `path_column:` and `label_column:`."
        lines = [f"{manifest.unit} {row.number}: {row.path[:200]}" for row in missing]
        listed = abbreviate(lines, 5 if advice else 200, "\n  ")
        raise InputError(
            f"{file} names {pluralise(len(missing), 'missing file')}, sought in {root}.{advice}\n  {listed}"
        )
    return [several[0] for several in candidates], account


def _names_in(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not is_clutter(name)]  # noqa: PTH208 (faster)
    except (OSError, ValueError):
        return []


def _by_name(folder: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """The images among `paths`, by their names with and without the suffix."""
    images = defaultdict(list)
    for path in filter(is_image, paths):
        name = class_name(posixpath.basename(path))
        images[name].append(f"{folder}/{path}")
        images[name.rpartition(".")[0]].append(f"{folder}/{path}")
    return images


def _advice(row: Row, root: str) -> str:
    """Why a list none of whose files exist may be so."""
    if "://" in row.path:
        return " These are addresses: download the images, and list their files."
    if not Path(root).is_dir():
        return " That folder does not exist. Set `root:` to the folder where the paths start."
    folder, name = posixpath.split(row.path.lstrip("/"))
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


def _account_for_repeats(file: str, manifest: Manifest, files: Sequence[str], account: Account) -> Account:
    first_rows: dict[str, Row] = {}
    repeats = []
    for row, image in zip(manifest.rows, files, strict=True):
        first = first_rows.setdefault(image, row)
        if first is not row:
            repeats.append((first, row))
    if clash := next(((first, row) for first, row in repeats if first.label != row.label), None):
        first, row = clash
        account = account.doubting(
            f"{file}, {manifest.unit} {row.number}: {row.path} has the label {row.label or '-1'!r}, but "
            f"{first.label or '-1'!r} on {manifest.unit} {first.number}. An image has one class: keep "
            "one of its rows, "
            "choose them with `where:`, or set `labelled: false`.",
            fatal=True,
        )
    return account.assuming(
        f"{Path(file).name} repeats an image on {pluralise(len(repeats), manifest.unit)}, and each counts as "
        f"a sample: {abbreviate([row.path for _, row in repeats], 3)}."
    )


def _account_for_spellings(file: str, manifest: Manifest, account: Account) -> Account:
    """`Cat` beside `cat`, or `01` beside `1`, is far more often a slip than two classes."""
    numbers = {row.label: row.number for row in reversed(manifest.rows) if row.label is not None}
    if pair := same_name_twice(sorted(numbers, key=numbers.__getitem__)):
        first, second = pair
        return account.doubting(
            f"{file}, {manifest.unit} {numbers[second]}: the label {second!r} is spelled {first!r} on "
            f"{manifest.unit} {numbers[first]}. Spell one class one way, and give two classes clearly "
            "different names.",
            fatal=True,
        )
    return account
