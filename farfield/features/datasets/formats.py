"""Recognising a data set from its path."""

import fnmatch
import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from farfield._utils.hashing import digest_json
from farfield.errors import InputError, abbreviate, suggestion
from farfield.features.datasets import published
from farfield.features.datasets.archives import TAR_SUFFIXES, read_archives
from farfield.features.datasets.folders import read_folder, walk
from farfield.features.datasets.listing import Listing, is_clutter, is_image, natural_order, objects
from farfield.features.datasets.lists import read_list
from farfield.features.datasets.naming import imagenet_synsets, named, read_class_names
from farfield.features.datasets.options import Dataset
from farfield.features.datasets.pixel_arrays import IDX, read_cifar, read_idx, read_npy
from farfield.features.datasets.selection import select
from farfield.features.fingerprints import file_digests

Reader = Callable[[Sequence[str], Dataset], Listing]
_MOST_SHARDS = 1_000_000


def _read_lists(files: Sequence[str], options: Dataset) -> Listing:
    return Listing.joined([read_list(file, options) for file in files])


def _read_parquet(files: Sequence[str], options: Dataset) -> Listing:
    from farfield.features.datasets.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(files, options)


# Each format's suffixes, its reader, and the options that only some formats heed.
_FORMATS: tuple[tuple[tuple[str, ...], Reader, set[str]], ...] = (
    (
        (".txt", ".lst", ".list", ".csv", ".tsv"),
        _read_lists,
        {"root", "path_column", "label_column", "where"},
    ),
    (TAR_SUFFIXES, read_archives, {"subfolder", "label_column"}),
    ((".zip",), read_archives, {"subfolder", "label_column"}),
    ((".parquet",), _read_parquet, {"path_column", "label_column"}),
    ((".npy",), read_npy, {"labels"}),
    ((".bin",), read_cifar, set()),
    (("idx3-ubyte", "idx3-ubyte.gz", "idx3.ubyte"), read_idx, {"labels"}),
)


def read_dataset(options: Dataset, *, download: bool = False) -> Listing:
    """The selected images of a data set, with their class names and digests."""
    assert options.path
    listing = _read(options.path, options, download)
    if not options.labelled:
        listing = listing.replace(labels=objects([None] * len(listing)))
    if given := options.class_names or (options.label_space and imagenet_synsets()):
        names = read_class_names(given) if isinstance(given, str) else given
        listing = listing.replace(labels=named(listing.classes, names, options.path).per_row())
    if not len(listing):
        raise InputError(f"{options.path} is empty: it has no images{' that match' * bool(options.where)}.")
    listing = select(listing, options).replace(exif_rotation=options.exif_rotation is not False)
    if listing.storage != "files":
        return listing
    selection = digest_json(
        [options.classes, options.limit_per_class, options.seed, options.where, options.root]
    )
    return listing.replace(digests=file_digests(list(listing.files), f"{selection}/{options.path}"))


def _read(path: str, options: Dataset, download: bool) -> Listing:
    if path.startswith(published.PREFIX):
        files = [published.local_copy(path, download=download)]
    elif path.startswith("s3://"):
        files = _remote_files(path)
    elif Path(path, "val_annotations.txt").is_file():
        files = [f"{path}/val_annotations.txt"]
    elif Path(path).is_dir():
        names = list(walk(path))
        files = _shards(path, [f"{path}/{name}" for name in names]) if not any(map(is_image, names)) else []
        if not files:
            _refuse_unheeded(path, options, set())
            return read_folder(path, names)
    else:
        files = _local_files(path)
    for suffixes, reader, heeded in _FORMATS:
        if all(file.lower().endswith(suffixes) for file in files):
            _refuse_unheeded(path, options, heeded)
            return reader(files, options)
    raise InputError(
        f"Cannot tell what kind of data set {path} is. Give a folder, or files that all end in one of "
        f"{abbreviate([suffixes[0] for suffixes, _, _ in _FORMATS])}."
    )


def _refuse_unheeded(path: str, options: Dataset, heeded: set[str]) -> None:
    for name in sorted({name for _, _, names in _FORMATS for name in names} - heeded):
        if getattr(options, name):
            raise InputError(f"`{name}:` has no meaning for a data set such as {path}. Remove it.")


def _shards(folder: str, files: Sequence[str]) -> list[str]:
    """The shards or Parquet files that a folder without images stands for."""
    if raw := [file for file in files if IDX.search(file) or file.endswith((".bin", ".npy"))]:
        raise InputError(
            f"{folder} holds {abbreviate([Path(file).name for file in sorted(raw)], 4)}. Name the file that "
            "you mean, or several with `*`."
        )
    shards = sorted(
        (file for file in files if file.lower().endswith((*TAR_SUFFIXES, ".parquet"))), key=natural_order
    )
    words = (
        re.findall(r"(?<![a-z])(train|val|validation|test)(?![a-z])", file[len(folder) :]) for file in shards
    )
    if len(splits := {found[0] for found in words if found}) > 1:
        raise InputError(
            f"{folder} holds several splits: {abbreviate(sorted(splits))}. Choose one by a pattern such as "
            "`train-*`."
        )
    return shards


def _expand_braces(pattern: str) -> list[str]:
    """WebDataset's `shard-{000..127}.tar`."""
    match = re.search(r"\{(\d+)\.\.(\d+)\}", pattern)
    if not match:
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not 0 < len(numbers) <= _MOST_SHARDS:
        raise InputError(f"The range in {pattern} must hold from 1 to {_MOST_SHARDS:,} shards.")
    return [
        f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}" for number in numbers
    ]


def _local_files(path: str) -> list[str]:
    if Path(path).exists():
        return [path]
    if "*" in path:
        pattern = "*".join(map(glob.escape, path.split("*")))
        files = sorted(glob.glob(pattern), key=natural_order)  # noqa: PTH207 (an absolute pattern)
        if not files:
            raise InputError(f"No file matches {path}.")
        return files
    files = _expand_braces(path)
    if missing := [file for file in files if not Path(file).exists()]:
        parent = Path(path).parent
        beside = (
            [item.name for item in parent.iterdir() if not is_clutter(item.name)] if parent.is_dir() else []
        )
        hint = suggestion(Path(path).name, beside) if len(files) == 1 else ""
        raise InputError(
            f"{abbreviate(missing)} does not exist. {hint if hint.startswith('Did') else ''}".strip()
        )
    return files


def _remote_files(address: str) -> list[str]:
    from farfield.features.datasets.remote import list_objects

    if address.lower().endswith((*TAR_SUFFIXES, ".zip", ".parquet")) or "*" in address:
        present = list_objects(re.split(r"[*{]", address)[0].rpartition("/")[0])
        files = (
            sorted(fnmatch.filter(present, address), key=natural_order)
            if "*" in address
            else _expand_braces(address)
        )
        if missing := sorted(set(files) - set(present)):
            raise InputError(f"{abbreviate(missing)} does not exist.")
    else:
        files = _shards(address, list_objects(address))
    if not files:
        raise InputError(f"{address} has no shards or Parquet files, which are what farfield reads from S3.")
    return files
