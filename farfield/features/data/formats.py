"""Recognising a data set from its path, and reading it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from farfield._utils.hashing import digest_json
from farfield.errors import InputError, abbreviate
from farfield.features.data import published
from farfield.features.data.archives import read_archives
from farfield.features.data.fingerprints import file_digests
from farfield.features.data.folders import read_folder
from farfield.features.data.layouts import FOLDER_SOURCES, check_layout, folder_labels
from farfield.features.data.listing import Listing, is_image, objects
from farfield.features.data.lists import LIST_SUFFIXES, read_list
from farfield.features.data.naming import imagenet_synsets, named, with_class_names
from farfield.features.data.options import Dataset
from farfield.features.data.parts import (
    TAR_SUFFIXES,
    account_for_parts,
    local_files,
    remote_files,
    shards_among,
)
from farfield.features.data.pixel_arrays import IDX, read_cifar, read_idx, read_npy, read_npz
from farfield.features.data.selection import exclude, select
from farfield.features.data.trees import Tree, account_for_tree, scan_tree
from farfield.features.data.unread import way_on

Reader = Callable[[Sequence[str], Dataset], Listing]
_MOST_STRAY_PICTURES = 20

LABEL_FILE_NAMES = (
    *("metadata.csv", "metadata.jsonl", "labels.npy", "val_annotations.txt"),
    *("image_class_labels.txt", "train_test_split.txt", "batches.meta.txt", "fine_label_names.txt"),
)
"""The files that are read for their labels if they lie in or beside a data set, without being named."""


def _read_lists(files: Sequence[str], options: Dataset) -> Listing:
    return Listing.joined([read_list(file, options) for file in files])


def _read_parquet(files: Sequence[str], options: Dataset) -> Listing:
    from farfield.features.data.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(files, options)


_COLUMNS = {"path_column", "label_column", "labels_from"}
# Each format's suffixes, its reader, and the options that only some formats heed.
_FORMATS: tuple[tuple[tuple[str, ...], Reader, set[str]], ...] = (
    (LIST_SUFFIXES, _read_lists, {"root", "where", *_COLUMNS}),
    (TAR_SUFFIXES, read_archives, {"subfolder", *_COLUMNS}),
    ((".zip",), read_archives, {"subfolder", *_COLUMNS}),
    ((".parquet",), _read_parquet, {"root", "where", *_COLUMNS}),
    ((".npy",), read_npy, {"labels"}),
    ((".npz",), read_npz, {"labels", "array", "label_column"}),
    ((".bin",), read_cifar, set()),
    (("idx3-ubyte", "idx3-ubyte.gz", "idx3.ubyte"), read_idx, {"labels"}),
)


class EmptyDatasetError(InputError):
    """A data set has no images."""


def has_dataset_suffix(name: str) -> bool:
    return any(name.lower().endswith(suffixes) for suffixes, _, _ in _FORMATS)


def read_dataset(
    options: Dataset, *, download: bool = False, needs_labels: bool = True, digests: bool = True
) -> Listing:
    """The selected images of a data set, with their class names, their digests and an account of the rest.

    Doubts about the labels are raised or noted only if the caller `needs_labels`, or selects by them.
    Without `digests`, whole files are not opened, and their digests stay zero.
    """
    assert options.path
    listing = _read(options.path, options, download)
    if not len(listing):
        left_out = "".join(f"\n  Left out {item}." for item in listing.account.left_out)
        raise EmptyDatasetError(
            f"{options.path} is empty: it has no images{' that match' * bool(options.where)}.{left_out}"
        )
    listing = _labelled(exclude(listing, options.exclude), options)
    labels_are_used = options.labelled and (needs_labels or bool(options.classes))
    listing = select(
        listing.replace(account=listing.account.settled(labels_are_used=labels_are_used)), options
    )
    if not len(listing):
        raise InputError(f"`exclude` leaves no image of {options.path}.")
    listing = listing.replace(
        account=check_layout(listing, options).settled(labels_are_used=labels_are_used),
        decoding=options.decoding(),
    )
    if listing.storage != "files" or not digests:
        return listing
    selection = [
        options.classes,
        options.limit_per_class,
        options.seed,
        options.where,
        options.root,
        *options.exclude,
    ]
    return listing.replace(
        digests=file_digests(list(listing.files), f"{digest_json(selection)}/{options.path}")
    )


def _labelled(listing: Listing, options: Dataset) -> Listing:
    """Apply `labelled`, `labels_from`, `class_names` and `label_space`."""
    assert options.path
    account = listing.account
    if not options.labelled:
        return listing.replace(
            labels=objects([None] * len(listing)), account=account.replace(labels_from=None)
        )
    if options.labels_from and options.labels_from in FOLDER_SOURCES:
        account = account.replace(labels_from=FOLDER_SOURCES[options.labels_from], doubts=())
        listing = listing.replace(
            labels=objects(folder_labels(listing.paths, options.labels_from)), account=account
        )
    if options.class_names:
        labels, account = with_class_names(listing.classes, options.class_names, options.path, account)
    elif options.label_space:
        labels = named(listing.classes, imagenet_synsets(), options.path)
    else:
        return listing
    return listing.replace(labels=labels.per_row(), account=account)


def _read(path: str, options: Dataset, download: bool) -> Listing:
    if path.startswith(published.PREFIX):
        listing = _read_files(path, [published.local_copy(path, download=download)], options)
        return listing.replace(
            account=listing.account.replace(format="torchvision", labels_from="torchvision")
        )
    if path.startswith("s3://"):
        return _read_files(path, remote_files(path), options)
    files = local_files(path)
    if files != [path] or not Path(path).is_dir():
        return _read_files(path, files, options)
    if Path(path, "val_annotations.txt").is_file():
        return _read_files(path, [f"{path}/val_annotations.txt"], options)
    tree = scan_tree(path)
    if len(tree.images) <= _MOST_STRAY_PICTURES and (shards := _read_shards(path, tree, options)):
        return shards
    if not tree.images and (advice := way_on(sorted(tree.others))):
        raise EmptyDatasetError(f"{path} has no image files. {advice}")
    _refuse_unheeded(path, options, {"label_column", "labels_from"})
    return read_folder(path, tree, options)


def _read_shards(folder: str, tree: Tree, options: Dataset) -> Listing | None:
    """The shards or Parquet files in a folder, if they hold more images than lie loose in it."""
    if not tree.images and (
        raw := sorted(name for name in tree.others if IDX.search(name) or name.endswith((".bin", ".npy")))
    ):
        raise InputError(
            f"{folder} holds {abbreviate(raw, 4)}. Name the file that you mean, or several with `*`."
        )
    shards = shards_among(folder, [f"{folder}/{name}" for name in tree.others])
    if not shards:
        return None
    try:
        listing = _read_files(folder, shards, options)
    except InputError:
        if len(tree.images) < 2:
            raise
        return None  # the folder's account reports them
    if tree.images and len(listing) <= len(tree.images):
        return None
    others = set(tree.others) - {shard.removeprefix(f"{folder}/") for shard in shards}
    metadata = sorted(name for name in others if name.lower().endswith(".parquet"))
    loose = sorted(tree.images) if listing.storage != "files" else []
    account = listing.account.leaving_out("file", loose, "a picture beside the shards", warn=True)
    account = account.leaving_out("file", metadata, "Parquet beside tar shards, taken for their metadata")
    rest = Tree(
        others=sorted(others.difference(metadata)), hidden=tree.hidden, broken=tree.broken, loops=tree.loops
    )
    account = account_for_tree(rest, (), account, labels_are_settled=account.labels_from is not None)
    return listing.replace(account=account)


def _read_files(path: str, files: Sequence[str], options: Dataset) -> Listing:
    for suffixes, reader, heeded in _FORMATS:
        if all(file.lower().endswith(suffixes) for file in files):
            _refuse_unheeded(path, options, heeded)
            listing = reader(files, options)
            return listing.replace(account=account_for_parts(files, listing.account))
    kinds = sorted({Path(file).suffix or "folders" for file in files})
    if any(map(is_image, files)):
        advice = "Give the folder of the images, or a list of them."
    elif len(kinds) > 1:
        advice = f"It matches files of several kinds: {abbreviate(kinds)}. Choose one, as in `*{kinds[-1]}`."
    else:
        known = abbreviate([suffix for suffixes, _, _ in _FORMATS for suffix in suffixes], 30)
        advice = way_on(files) or f"Give one folder, or files that all end in one of {known}."
    raise InputError(f"Cannot tell what kind of data set {path} is. {advice}")


def _refuse_unheeded(path: str, options: Dataset, heeded: set[str]) -> None:
    for name in sorted({name for _, _, names in _FORMATS for name in names} - heeded):
        if getattr(options, name):
            raise InputError(f"`{name}:` has no meaning for a data set such as {path}. Remove it.")
