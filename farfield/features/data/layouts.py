"""Labels from folders, and the signs that a set's folders or classes are not what they are taken for."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from farfield._utils.arrays import Array
from farfield.errors import abbreviate
from farfield.features.data.accounting import Account, Doubt
from farfield.features.data.columns import split_in
from farfield.features.data.listing import Listing, class_name
from farfield.features.data.naming import same_name_twice
from farfield.features.data.options import Dataset

FOLDER_SOURCES = {
    "top_folder": "each image's top folder",
    "parent_folder": "the folder that holds each image",
    "folder_path": "each image's folder path",
}
_BATCH = re.compile(
    r"(batch|part|shard|chunk|fold|folder|images?|imgs?|data|set)[\W_]*\d*|\d{5,}", re.IGNORECASE
)
_UNLABELLED = re.compile(r"_*(un|no)[\W_]?label+(ed)?|_*unsorted", re.IGNORECASE)
_MISSING = {"nan", "na", "n/a", "#n/a", "null", "none", "?"}
_NOT_PICTURES = {
    "ground_truth",
    "groundtruth",
    "mask",
    "masks",
    "annotations",
    "labels",
    "segmentations",
    "trimaps",
}
_MASK_ENDINGS = ("_mask.", "-mask.", ".mask.", "_seg.", ".seg.", "_segmentation.", "_Segmentation.", "_gt.")
_CONFIRM = "If they are classes, set `labels_from: top_folder`."


def folder_labels(paths: Sequence[str] | Array, source: str = "top_folder") -> list[str | None]:
    """Each image's class, by one of `FOLDER_SOURCES`. An image in no folder has no label."""
    if source == "top_folder":
        folders = [path[: path.find("/") + 1] for path in paths]
    else:
        folders = [path[: path.rfind("/") + 1] for path in paths]
    names = {folder: folder.strip("/") for folder in set(folders)}
    if source == "parent_folder":
        names = {folder: name.rpartition("/")[2] for folder, name in names.items()}
    classes = {folder: class_name(name) or None for folder, name in names.items()}
    return [classes[folder] for folder in folders]


def look_like_batches(names: Sequence[str]) -> bool:
    """Whether folders are named as `batch3`, `images` and `00017` are."""
    return all(_BATCH.fullmatch(name) for name in names)


def check_layout(listing: Listing, options: Dataset) -> Account:
    """The listing's account, with whatever its paths and class names give cause to say."""
    account, names = listing.account, listing.classes.names
    if note := _mask_note(listing.paths):
        account = account.assuming(note)
    doubts = list(_class_doubts(names, options))
    if options.labels_from is None and (account.labels_from or "").startswith(FOLDER_SOURCES["top_folder"]):
        folders = {path.rpartition("/")[0] for path in listing.paths} - {""}
        tops = sorted({class_name(folder.partition("/")[0]) for folder in folders})
        splits = [name for name in tops if split_in(name) or name.lower() in _NOT_PICTURES]
        # One such name among many is a class, as `train` is among vehicles.
        if len(splits) == len(tops) > 0 or (len(splits) > 1 and 2 * len(splits) >= len(tops)):
            account = account.assuming(
                f"The top folders look like splits, and are read together: {abbreviate(tops)}. Point "
                f"at one. {_CONFIRM}"
            )
        else:
            doubts += _folder_doubts(tops, folders)
    elif (
        not names
        and options.labelled
        and len({path.rpartition("/")[0] for path in listing.paths}) > 1
        and listing.storage == "files"
    ):
        doubts.append(
            Doubt(
                "The images have no labels, but lie in several folders. If those are the classes, "
                "set `labels_from: parent_folder`."
            )
        )
    for doubt in doubts:
        account = account.doubting(doubt.text, fatal=doubt.fatal)
    return account


def _mask_note(paths: Array) -> str | None:
    """A warning about images such as `a_mask.png` that lie beside an `a.png`."""
    text = "\n".join(paths)
    for ending in (ending for ending in _MASK_ENDINGS if ending in text):
        stems = {path.rpartition(".")[0] for path in paths}
        if masks := [path for path in paths if ending in path and path.partition(ending)[0] in stems]:
            return (
                f"What looks like masks counts as samples: {abbreviate(masks, 3)}. Leave them out with "
                f"`exclude: '*{ending}*'`."
            )
    return None


def _folder_doubts(tops: Sequence[str], folders: set[str]) -> Iterator[Doubt]:
    listed = abbreviate(tops)
    second_level = {tuple(folder.split("/")[:2]) for folder in folders if "/" in folder}
    shared = [name for name, count in Counter(name for _, name in second_level).items() if count > 1]
    if pair := same_name_twice(tops):
        text = (
            f"The folders {pair[0]!r} and {pair[1]!r} look like one class. Merge "
            "them. If they are two, set `labels_from: top_folder`."
        )
        yield Doubt(text, fatal=len(pair[0]) > 1 or pair[0].isdigit())  # `A` and `a` are two letters
    if len(tops) == 1 and len(folders) > 1:
        yield Doubt(f"Everything is one class, {tops[0]!r}. If the classes are inside it, point at it.")
    elif (
        second_level
        and all(len(top) == 1 and name.lower().startswith(top.lower()) for top, name in second_level)
        and tops[0].isalpha()
    ):
        yield Doubt(
            f"The top folders look like initials: {listed}. If the classes are inside them, set "
            f"`labels_from: folder_path`. {_CONFIRM}"
        )
    elif len(shared) > 1:
        yield Doubt(
            f"The top folders ({listed}) are the classes, but they share the subfolders "
            f"{abbreviate(sorted(shared), 4)}. If those are the "
            f"classes, set `labels_from: parent_folder`. Otherwise set `labels_from: top_folder`."
        )
    elif len(tops) > 1 and look_like_batches(tops) and not tops[0].isdigit():
        yield Doubt(f"The top folders look like batches: {listed}. {_CONFIRM}")
    elif len(tops) > 1 and (
        odd := [name for name in tops if name.lower() in _NOT_PICTURES - {"mask"} or name.startswith("_")]
    ):
        yield Doubt(
            f"{abbreviate(odd)} may not be a class. Leave it out with `exclude: '{odd[0]}/*'`, or "
            "confirm it with `labels_from: top_folder`."
        )


def _class_doubts(names: Sequence[str], options: Dataset) -> Iterator[Doubt]:
    if options.classes or options.labels_from or len(names) < 2:
        return
    for name in names:
        if _UNLABELLED.fullmatch(name) or name.lower() in _MISSING:
            yield Doubt(
                f"{name!r} looks like the lack of a label, and not like a class. Name the classes to "
                "keep with "
                f"`classes:`, or leave its files out with `exclude:`.",
                fatal=bool(_UNLABELLED.fullmatch(name)),
            )
    known = set(names)
    for name in names:
        parts = re.split(r"\s*[|;,]\s*", name) if re.search("[|;,]", name) else name.split()
        if len(parts) > 1 and ("|" in name or known.issuperset(parts)):
            yield Doubt(
                f"{name!r} looks like several labels, but counts as a class of its own. Choose the "
                "classes to keep with `classes:`."
            )
            break
