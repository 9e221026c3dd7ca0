"""WebDataset's samples: the files of an archive whose names agree up to the first dot."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from farfield.errors import InputError, abbreviate, suggestion
from farfield.features.data.accounting import Account

Sidecars = Mapping[str, Sequence[str | None]]
"""The label in each `.cls` or `.json` file, once for each time that the archive holds that name."""

_MOST_FIELDS = 8
_NOT_THE_PICTURE = re.compile(
    r"(^|[._])(seg|segmentation|mask|label|gt|depth|normal|target)s?[._]", re.IGNORECASE
)


def split_name(path: str) -> tuple[str, str]:
    """A file's sample key and its field: `a/s1.input.jpg` gives `a/s1` and `input.jpg`."""
    folder, slash, name = path.rpartition("/")
    stem, _, field = name.partition(".")
    return folder + slash + stem, field


def choose_field(
    file: str, images: Sequence[str], sidecars: Sidecars, asked: str | None, account: Account
) -> tuple[list[bool], Account]:
    """Which images are samples, where each sample has several, such as a picture and its mask."""
    parts = [split_name(image) for image in images]
    fields = sorted({field for _, field in parts})
    if asked:
        if asked not in fields:
            raise InputError(f"{file} has no images in the field {asked!r}. {suggestion(asked, fields)}")
        chosen = [asked]
    else:
        by_key = Counter(key for key, _ in set(parts))
        shared = sum(count > 1 for count in by_key.values())
        # In `cat.1.jpg` and `cat.2.jpg`, what follows the dot numbers the images, and is no field.
        are_fields = len(fields) <= _MOST_FIELDS and not any(field[0].isdigit() for field in fields)
        if not are_fields or 2 * shared <= len(by_key):
            return [True] * len(images), account
        chosen = [field for field in fields if not _NOT_THE_PICTURE.search(field)] or fields
        has_own_label = all(
            posixpath.splitext(image)[0] + ".cls" in sidecars and "." in field
            for image, (_, field) in zip(images, parts, strict=True)
        )
        if has_own_label:
            return [True] * len(images), account
        if max(Counter(key for key, field in set(parts) if field in chosen).values()) > 1:
            account = account.assuming(
                f"Each sample has several images ({abbreviate(chosen)}), and each image counts as a sample. "
                f"Choose one, as in `path_column: {chosen[0]}`."
            )
    kept = [field in chosen for _, field in parts]
    dropped = [image for image, keep in zip(images, kept, strict=True) if not keep]
    reason = "in another field of its sample, which `path_column:` can choose"
    return kept, account.leaving_out("file", dropped, reason, warn=not asked)


def match_sidecars(images: Sequence[str], sidecars: Sidecars, suffixes: Sequence[str]) -> list[str | None]:
    """Each image's label file: the one with its name, or else the only one with its sample's key."""
    labelled = {name for name, labels in sidecars.items() if any(labels)}
    if not labelled:
        return [None] * len(images)
    stems = {posixpath.splitext(image)[0] for image in images}
    by_key = defaultdict(list)
    for name in labelled:
        stem, suffix = posixpath.splitext(name)
        key = split_name(name)[0]
        if stem == key or stem not in stems:  # not the file of another image, as `cat.1.cls` is
            by_key[key, suffix].append(name)

    def sidecar_of(image: str) -> str | None:
        for suffix in suffixes:
            for name in (posixpath.splitext(image)[0] + suffix, image + suffix):
                if name in labelled:
                    return name
        for suffix in suffixes:
            if len(names := by_key.get((split_name(image)[0], suffix), [])) == 1:
                return names[0]
        return None

    return [sidecar_of(image) for image in images]
