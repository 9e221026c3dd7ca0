"""One loader for all backbones: each image is read and decoded once, and leaves as each network's pixels.

The loader has a pool of threads. In a short job they decode by themselves. In a long one each starts a child
process, and passes its chunks to that process once it has started, so that decoding is not bound by the GIL.
This module does not import torch.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from farfield.errors import FarfieldError
from farfield.features.extraction.chunks import (
    Chunk,
    DecodedChunk,
    Images,
    InputView,
    decode_chunk,
    split_into_chunks,
)
from farfield.features.extraction.loader_process import DecodingProcess, pack_views

Block = tuple[Images, Collection[int]]
"""Some images, and the numbers of the views that are wanted of them."""

_MIN_IMAGES_FOR_PROCESSES = 256  # images in one call
_MAX_CHUNK_IMAGES = 16


class Loader:
    """Decodes images into `views`, in `workers` threads. With 0 workers it uses the caller's thread.

    Workers run ahead of the caller, across blocks, by about `ahead` images. Close it to end its processes.
    """

    def __init__(self, views: Sequence[InputView], workers: int, ahead: int = 0) -> None:
        self._views, self._workers = list(views), workers
        self._chunks_ahead = 2 * workers + ahead // _MAX_CHUNK_IMAGES
        self._threads = ThreadPoolExecutor(max(workers, 1), "farfield-loader")
        self._packed_views: bytes | None = None
        self._processes: dict[int, DecodingProcess] = {}  # by the thread that each serves
        self._closed = False

    def load(self, blocks: Iterable[Block]) -> Generator[Iterator[DecodedChunk], None, None]:
        """Yield an iterator of each block's decoded chunks. Use one up before taking the next."""
        with contextlib.closing(self._decode_ahead(blocks)) as stream:
            for first in stream:
                yield _until_none(first, stream)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self._threads.shutdown()
        while self._processes:
            self._processes.popitem()[1].stop()

    def _decode_ahead(self, blocks: Iterable[Block]) -> Generator[DecodedChunk | None, None, None]:
        """Yield the decoded chunks in order, and None after the last of each block."""
        if not self._workers:
            yield from (task and task() for task in self._tasks(blocks))
            return
        queue: deque[Future[DecodedChunk] | None] = deque()
        try:
            for task in self._tasks(blocks):
                queue.append(task and self._threads.submit(task))
                if len(queue) > self._chunks_ahead:
                    yield _result(queue.popleft())
            while queue:
                yield _result(queue.popleft())
        finally:
            for future in filter(None, queue):
                future.cancel()

    def _tasks(self, blocks: Iterable[Block]) -> Iterator[Callable[[], DecodedChunk] | None]:
        seen = 0
        for images, wanted in blocks:
            if self._workers and seen < _MIN_IMAGES_FOR_PROCESSES <= seen + len(images):
                self._packed_views = self._packed_views or pack_views(self._views)
            seen += len(images)
            size = min(_MAX_CHUNK_IMAGES, 1 + len(images) // (4 * max(self._workers, 1)))
            for chunk in split_into_chunks(images, size):
                yield functools.partial(self._decode, chunk, wanted)
            yield None

    def _decode(self, chunk: Chunk, wanted: Collection[int]) -> DecodedChunk:
        """Decode in this thread's process if that is ready, and else in the thread itself."""
        thread = threading.get_ident()
        if self._packed_views and thread not in self._processes:
            self._processes[thread] = DecodingProcess(self._views, self._packed_views)
        if (process := self._processes.get(thread)) and process.is_ready():
            try:
                return process.decode(chunk, wanted)
            except OSError:  # it was killed; the next chunk starts another
                self._processes.pop(thread).stop()
                if self._closed:
                    raise FarfieldError("The loader was closed.") from None
        return decode_chunk(chunk, {number: self._views[number] for number in wanted})


def _until_none(chunk: DecodedChunk | None, stream: Iterator[DecodedChunk | None]) -> Iterator[DecodedChunk]:
    while chunk is not None:
        yield chunk
        chunk = next(stream)


def _result(future: Future[DecodedChunk] | None) -> DecodedChunk | None:
    return future.result() if future else None
