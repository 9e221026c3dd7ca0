"""Common torchvision sets by name, such as `torchvision:cifar10/train`.

torchvision downloads each once and checks its published checksum. It is then written as Parquet, so that
planning needs neither torch nor the network.
"""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farfield._utils.files import cache_folder
from farfield.errors import InputError, explain, require_known

PREFIX = "torchvision:"
_BY_FLAG: dict[str, dict[str, Any]] = {"train": {"train": True}, "test": {"train": False}}


def _by_name(*splits: str) -> dict[str, dict[str, Any]]:
    return {split: {"split": split} for split in splits}


SETS = {
    "cifar10": ("CIFAR10", _BY_FLAG),
    "cifar100": ("CIFAR100", _BY_FLAG),
    "mnist": ("MNIST", _BY_FLAG),
    "fashion-mnist": ("FashionMNIST", _BY_FLAG),
    "kmnist": ("KMNIST", _BY_FLAG),
    "svhn": ("SVHN", _by_name("train", "test")),
    "stl10": ("STL10", _by_name("train", "test")),
    "dtd": ("DTD", _by_name("train", "val", "test")),
    "flowers102": ("Flowers102", _by_name("train", "val", "test")),
    "food101": ("Food101", _by_name("train", "test")),
    "pets": ("OxfordIIITPet", _by_name("trainval", "test")),
    "aircraft": ("FGVCAircraft", _by_name("train", "val", "trainval", "test")),
}


def local_copy(path: str, *, download: bool) -> str:
    """Return the cached Parquet file of a named set. With `download`, fetch it if it is missing."""
    name, _, split = path.removeprefix(PREFIX).lower().partition("/")
    require_known("torchvision set", name, SETS)
    if not split:
        raise InputError(f"{path} needs a split, as in {PREFIX}{name}/test.")
    require_known(f"split of {name}", split, SETS[name][1])
    file = cache_folder("datasets") / f"{name}-{split}.parquet"
    if not file.exists():
        if not download:
            raise InputError(
                f"{path} has not been downloaded yet. `farfield fetch` or `farfield run` does that."
            )
        _convert(name, split, file)
    return str(file)


def _convert(name: str, split: str, file: Path) -> None:
    """Download a set with torchvision, and write it as Parquet."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torchvision
    from filelock import FileLock

    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_name(f"{name}.lock")), contextlib.redirect_stdout(sys.stderr):
        if file.exists():
            return
        kind, splits = SETS[name]
        try:
            dataset = getattr(torchvision.datasets, kind)(
                file.parent / "torchvision", download=True, **splits[split]
            )
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot download {PREFIX}{name}/{split}: {explain(error)}\nCheck the network, or "
                "point `path:` at a copy on disk."
            ) from None
        staged = file.with_suffix(".partial")
        schema = pa.schema({"image": pa.binary(), "label": pa.string()})
        with pq.ParquetWriter(staged, schema, compression="none") as writer:
            for rows in _row_groups(dataset):
                writer.write_table(pa.Table.from_pylist(rows, schema))
        staged.replace(file)


def _row_groups(dataset: Any) -> Iterator[list[dict[str, Any]]]:
    names = getattr(dataset, "classes", None)
    for start in range(0, len(dataset), 256):
        rows = []
        for index in range(start, min(start + 256, len(dataset))):
            image, code = dataset[index]
            image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
            rows.append({"image": buffer.getvalue(), "label": str(names[code] if names else code)})
        yield rows
