"""The published layouts of corruption benchmarks, each of which is many data sets in one folder."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from farfield.errors import InputError, abbreviate
from farfield.features.data.formats import read_dataset
from farfield.features.data.listing import Listing, is_clutter
from farfield.features.data.options import Dataset
from farfield.features.data.selection import select

_LEVELS = 5


def read_corrupted(options: Dataset, severities: Sequence[int]) -> Iterator[tuple[str, int, Listing]]:
    """Each corruption and severity in a folder. Nothing if the folder has neither layout.

    ImageNet-C and -C-bar have `KIND/SEVERITY/CLASS/`, perhaps under a folder for each family of kinds.
    CIFAR-C has `labels.npy`, and a `KIND.npy` that holds the five severities one after another.
    """
    folder = Path(options.path or "")
    if (folder / "labels.npy").is_file():
        for file in sorted(folder.glob("*.npy")):
            if file.name == "labels.npy" or is_clutter(file.name):
                continue
            whole = read_dataset(
                options.model_copy(update={"path": str(file), "classes": None, "limit_per_class": None})
            )
            size, rest = divmod(len(whole), _LEVELS)
            if rest:
                raise InputError(
                    f"{file} has {len(whole):,} images, which is not {_LEVELS} severities of equal size."
                )
            for severity in severities:
                yield (
                    file.stem,
                    severity,
                    select(whole.take(slice((severity - 1) * size, severity * size)), options),
                )
        return
    kinds = _kind_folders(folder, depth=2)
    unread = [
        item.name for item in _subfolders(folder) if not any(kind.is_relative_to(item) for kind in kinds)
    ]
    for kind in kinds:
        levels = _severity_folders(kind)
        present = [severity for severity in severities if severity in levels]
        for severity in present:
            listing = read_dataset(options.model_copy(update={"path": str(levels[severity])}))
            account = listing.account
            if levels[severity].name != str(severity):
                account = account.replace(
                    format=f"folder {levels[severity].name}, severity {severity} by rank"
                )
            if severity == present[0]:
                others = [
                    f"{kind.name}/{item.name}" for level, item in levels.items() if level not in present
                ]
                account = account.leaving_out("folder", others, "not in `severities`")
                if absent := [level for level in severities if level not in levels]:
                    account = account.assuming(f"{kind.name} has no severity {abbreviate(absent)}.")
            if kinds != [folder]:
                account = account.leaving_out(
                    "folder", unread, "not laid out as KIND/SEVERITY/CLASS", warn=True
                )
                unread = []
            yield kind.name, severity, listing.replace(account=account)


def _subfolders(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208
    return [folder / name for name in names if not is_clutter(name) and os.path.isdir(folder / name)]  # noqa: PTH112


def _severity_folders(kind: Path) -> dict[int, Path]:
    """A kind's folders by severity. ImageNet-C-bar names them by strength, as in `0.80`: those are ranked."""
    folders = _subfolders(kind)
    if not all(re.fullmatch(r"[1-5]|[0-9]+\.[0-9]+", item.name) and _subfolders(item) for item in folders):
        return {}
    if all(item.name.isdigit() for item in folders):
        return {int(item.name): item for item in folders}
    return dict(enumerate(sorted(folders, key=lambda item: float(item.name)), 1))


def _kind_folders(folder: Path, depth: int) -> list[Path]:
    if _severity_folders(folder):
        return [folder]
    return [kind for item in _subfolders(folder) for kind in _kind_folders(item, depth - 1)] if depth else []
