"""The published layouts of corruption benchmarks, each of which is many data sets in one folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from farfield.errors import InputError
from farfield.features.datasets.formats import read_dataset
from farfield.features.datasets.listing import Listing, is_clutter
from farfield.features.datasets.options import Dataset
from farfield.features.datasets.selection import select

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
    for kind in _kind_folders(folder, depth=2):
        for severity in severities:
            if (kind / str(severity)).is_dir():
                yield (
                    kind.name,
                    severity,
                    read_dataset(options.model_copy(update={"path": str(kind / str(severity))})),
                )


def _subfolders(folder: Path) -> list[Path]:
    return (
        sorted(item for item in folder.iterdir() if not is_clutter(item.name) and item.is_dir())
        if folder.is_dir()
        else []
    )


def _kind_folders(folder: Path, depth: int) -> list[Path]:
    inside = _subfolders(folder)
    if inside and all(item.name in set("12345") and _subfolders(item) for item in inside):
        return [folder]
    return [kind for item in inside for kind in _kind_folders(item, depth - 1)] if depth else []
