"""Tensors in safetensors and torch files. torch is imported only to read one."""

import functools
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError
from farfield.features.data.precomputed.column import BARE, Column


def safetensors_columns(path: str) -> dict[str, Column]:
    from safetensors import SafetensorError, safe_open

    def read(name: str, dtype: str, span: slice) -> Array:
        in_numpy = dtype != "BF16" and not dtype.startswith("F8")
        with safe_open(path, "np" if in_numpy else "pt") as file:
            values = file.get_slice(name)[span]
        return np.asarray(values if in_numpy else values.float())

    def column(name: str, dtype: str, shape: tuple[int, ...]) -> Column:
        def blocks(size: int) -> Iterator[Array]:
            return (read(name, dtype, span) for span in spans(shape[0], size))

        return Column(
            shape, "f" if "F" in dtype else "i", blocks, functools.partial(read, name, dtype, slice(None))
        )

    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            return {
                name: column(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()
            }
    except SafetensorError as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}.") from None


def torch_columns(path: str) -> dict[str, Column]:
    """A tensor, a dictionary of tensors and lists, or the pair (embeddings, labels)."""
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which farfield does not "
            "unpickle. Save only "
            "tensors and lists: `torch.from_numpy` converts an array."
        ) from None
    except Exception as error:  # a damaged file raises many kinds
        raise InputError(
            f"Cannot read {path} as a torch file: "
            f"{str(error).splitlines()[0] if str(error) else 'it is cut short'}."
        ) from None
    if isinstance(content, torch.Tensor):
        content = {BARE: content}
    elif (
        isinstance(content, list | tuple)
        and len(content) == 2
        and getattr(content[0], "ndim", 0) == 2
        and getattr(content[1], "ndim", 1) == 1
    ):
        content = {BARE: content[0], "label": content[1]}
    if not isinstance(content, Mapping):
        raise InputError(
            f"{path} holds a {type(content).__name__}. Save one tensor (`torch.cat` joins batches), "
            "or a dictionary of tensors."
        )
    return {str(name): _torch_column(value, f"{name!r} in {path}") for name, value in content.items()}


def _torch_column(value: Any, what: str) -> Column:
    import torch

    if isinstance(value, list | tuple) and all(isinstance(item, str | int) for item in value):
        return Column.of(np.array(value))
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
        return Column.unreadable(InputError(f"{what} is not a dense tensor, nor a list of labels."))
    tensor = value.detach()

    def read(span: Any) -> Array:
        part = tensor[span]
        return np.asarray(part.float() if part.is_floating_point() and part.itemsize < 4 else part)

    kind = "f" if tensor.is_floating_point() else "c" if tensor.is_complex() else "i"
    return Column(
        tuple(tensor.shape), kind, lambda size: map(read, spans(len(tensor), size)), lambda: read(...)
    )
