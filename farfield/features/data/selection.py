"""Choosing a set's rows: `exclude`, `classes`, seeded samples and splits.

Rows are ranked by a hash of the seed and their path, never by position, so adding images to a set leaves
nearly all earlier choices as they were.
"""

import fnmatch
import re
from collections import Counter

import numpy as np

from farfield._utils.arrays import Array
from farfield._utils.hashing import digest_bytes
from farfield.errors import InputError, require_known
from farfield.features.data.labels import objects, to_label
from farfield.features.data.listing import Listing, ReadReport
from farfield.features.data.options import Dataset


def exclude(listing: Listing, options: Dataset) -> Listing:
    """Apply `exclude`. Raise `InputError` if a pattern matches no image, or if none is left."""
    for pattern in options.exclude:
        matches = re.compile(fnmatch.translate(pattern)).match
        kept = np.array([not matches(path) for path in listing.paths], bool)
        if listing.inner_paths is not None:
            kept &= np.array([not matches(path) for path in listing.inner_paths], bool)
        if len(listing) and kept.all():
            raise InputError(f"`exclude: {pattern}` matches no image. Paths look like {listing.paths[0]}.")
        listing = listing.keep(kept, "matched by `exclude`")
        if not len(listing):
            raise InputError(f"`exclude` leaves no image of {options.path or 'this set'}.")
    return listing


def select(listing: Listing, options: Dataset) -> Listing:
    """Apply `classes` and `limit_per_class`."""
    if options.classes:
        wanted = [to_label(name) or name for name in options.classes]
        for name in wanted:
            require_known("class", name, listing.classes.names)
        kept = np.isin(listing.classes.codes, [listing.classes.names.index(name) for name in wanted])
        listing = listing.keep(kept, "not in `classes`")
    if options.limit_per_class:
        codes = listing.classes.codes
        order = np.lexsort((_hash_ranks(listing.own_paths, f"limit {options.seed}"), codes))
        rank = np.arange(len(order)) - np.searchsorted(codes[order], codes[order])
        kept = np.zeros(len(listing), bool)
        kept[order[rank < options.limit_per_class]] = True
        listing = listing.keep(kept, "beyond `limit_per_class`")
    return listing


def hold_out(listing: Listing, options: Dataset, of: int) -> tuple[Listing, Listing]:
    """Split a listing into the rows that stay and about `options.hold_out * of` held-out rows.

    Each class gives the same share. A group is never divided, copies of one image count as a group, and every
    class keeps a row.
    """
    assert options.hold_out
    share = options.hold_out * of / len(listing)
    groups = _groups(listing, options)
    members: dict[str, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    codes = listing.classes.codes.tolist()
    totals, taken = Counter(codes), Counter[int]()
    held = np.zeros(len(listing), bool)
    names = objects(members)
    for name in names[np.argsort(_hash_ranks(names, f"split {options.seed}"))]:
        adds = Counter(codes[row] for row in members[name])
        # Take the group if that brings its classes nearer to their share, or gives them their first row.
        nearer = (
            sum(count * (2 * (taken[code] - share * totals[code]) + count) for code, count in adds.items())
            <= 0
        )
        wanted = nearer or not any(taken[code] for code in adds)
        if wanted and all(taken[code] + count < totals[code] for code, count in adds.items()):
            taken += adds
            held[members[name]] = True
    if not held.any():
        raise InputError("Nothing can be held out of train, since every class is one image or one group.")
    report = ReadReport("held out of train", listing.report.labels_from)
    return listing.take(~held), listing.take(held).replace(report=report)


def _groups(listing: Listing, options: Dataset) -> list[str]:
    """Name each row's group: its `group_column`, its match of `group_pattern`, or else its digest."""
    if options.group_column:
        if listing.groups is None:
            raise InputError(
                "`group_column` needs a train set with columns. For folders, use `group_pattern`."
            )
        return [str(group) for group in listing.groups]
    if not options.group_pattern:
        return [digest.tobytes().hex() for digest in listing.digests]
    groups = []
    for path in listing.own_paths:
        if (match := re.search(options.group_pattern, path)) is None:
            raise InputError(f"`group_pattern` {options.group_pattern!r} matches nothing in the path {path}.")
        groups.append(str(match.groups() or match[0]))
    return groups


def _hash_ranks(names: Array, seed: str) -> Array:
    """Give each name a pseudo-random uint64 that depends only on the name and the seed."""
    digests = (digest_bytes(f"{seed} {name}".encode(errors="surrogateescape"))[:8] for name in names)
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)
