"""Several networks fed by one loader, so that each image is decoded once for all of them."""

import contextlib
import itertools
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from farfield._utils.arrays import Array
from farfield.errors import InputError
from farfield.features.extraction.chunks import DecodedChunk, Images
from farfield.features.extraction.devices import decoding_workers
from farfield.features.extraction.extractor import Extractor
from farfield.features.extraction.loader import Loader


@dataclass(frozen=True)
class EmbeddedBlock:
    """The embeddings of a block of images, by each network of a group.

    `embeddings` has, for each network, one float32 array for each feature. Their rows are the block's `rows`,
    in ascending order, and the other images are `unreadable`. A network that raised, in this block or an
    earlier one, is among the `failures` instead.
    """

    rows: Array
    embeddings: dict[str, list[Array]]
    unreadable: dict[int, InputError]
    failures: dict[str, Exception]


class ExtractorGroup:
    """Named extractors on one device, with the loader that feeds them. Use it in a `with`, or close it."""

    def __init__(self, extractors: Mapping[str, Extractor], workers: int | None = None) -> None:
        self.extractors = dict(extractors)
        views = list(dict.fromkeys(extractor.view for extractor in extractors.values()))
        self._view_numbers = {name: views.index(extractor.view) for name, extractor in extractors.items()}
        first = next(iter(extractors.values()))
        ahead = 2 * max(extractor.batch_size for extractor in extractors.values())
        self._loader = Loader(views, decoding_workers(first.device) if workers is None else workers, ahead)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._loader.close()

    def embed(self, blocks: Iterable[Images]) -> Iterator[EmbeddedBlock]:
        """Embed each block with every network. Decoding runs ahead, but the networks never do."""
        return self.embed_some((images, self.extractors) for images in blocks)

    def embed_some(self, blocks: Iterable[tuple[Images, Collection[str]]]) -> Iterator[EmbeddedBlock]:
        """Embed each block with the networks that are named beside it."""
        failures: dict[str, Exception] = {}
        to_load, to_embed = itertools.tee(blocks)
        wanted = (
            (images, {self._view_numbers[name] for name in names if name not in failures})
            for images, names in to_load
        )
        with contextlib.closing(self._loader.load(wanted)) as loaded:
            for chunks, (_, names) in zip(loaded, to_embed, strict=True):
                yield self._embed_block(chunks, names, failures)

    def _embed_block(
        self, chunks: Iterator[DecodedChunk], names: Collection[str], failures: dict[str, Exception]
    ) -> EmbeddedBlock:
        by_view: dict[int, dict[str, Extractor]] = {}
        for name in names:
            if name not in failures:
                by_view.setdefault(self._view_numbers[name], {})[name] = self.extractors[name]
        batchers = {number: _Batcher(extractors, failures) for number, extractors in by_view.items()}
        rows: list[int] = []
        unreadable: dict[int, InputError] = {}
        for chunk in chunks:
            rows += chunk.rows
            unreadable |= chunk.unreadable
            for number, batcher in batchers.items():
                if number in chunk.failures:
                    batcher.fail(chunk.failures[number])
                else:
                    batcher.add(chunk.pixels[number])
        order = np.argsort(rows)  # a container gives its images in its own order
        embeddings = {
            name: [values[order] for values in features]
            for batcher in batchers.values()
            for name, features in batcher.finish().items()
        }
        return EmbeddedBlock(np.array(rows, np.int64)[order], embeddings, unreadable, dict(failures))


class _Batcher:
    """Gathers one view's pixels into batches, and sends each to the device once for all its networks."""

    def __init__(self, extractors: Mapping[str, Extractor], failures: dict[str, Exception]) -> None:
        self._extractors, self._failures = dict(extractors), failures
        self._device = next(iter(extractors.values())).device
        self._size = max(extractor.batch_size for extractor in extractors.values())
        self._waiting: list[Array] = []
        self._outputs: dict[str, list[tuple[Tensor, ...]]] = {name: [] for name in extractors}

    def add(self, images: Sequence[Array]) -> None:
        self._waiting += images
        while len(self._waiting) >= self._size:
            self._run(self._waiting[: self._size])
            del self._waiting[: self._size]

    def fail(self, error: Exception) -> None:
        self._failures |= dict.fromkeys(self._extractors, error)
        self._extractors.clear()

    def finish(self) -> dict[str, list[Array]]:
        """Run the last partial batch, and fetch the results. Only this waits for a GPU."""
        if self._waiting:
            self._run(self._waiting)
        results = {}
        for name, extractor in self._extractors.items():
            batches = self._outputs[name] or [tuple(torch.empty(0, 0) for _ in extractor.features)]
            with self._recording_failure(name):
                results[name] = [torch.cat(parts).cpu().numpy() for parts in zip(*batches, strict=True)]
        return results

    def _run(self, images: Sequence[Array]) -> None:
        if len(shapes := {image.shape for image in images}) > 1:
            first, second, *_ = sorted(shapes)
            self.fail(
                InputError(f"A transform must give one shape, but gave {first} and {second}. Resize in it.")
            )
        if not self._extractors:
            return
        on_cuda, dtype = self._device.type == "cuda", torch.tensor(images[0].flat[:0]).dtype
        batch = torch.empty((len(images), *images[0].shape), dtype=dtype, pin_memory=on_cuda)
        np.stack(images, out=batch.numpy())
        batch = batch.to(self._device, non_blocking=on_cuda)
        for name in self._extractors:
            with self._recording_failure(name):
                self._outputs[name].append(self._extractors[name].run(batch))
        self._extractors = {
            name: item for name, item in self._extractors.items() if name not in self._failures
        }

    @contextlib.contextmanager
    def _recording_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold activations, and the others need the room
            self._failures[name] = error
