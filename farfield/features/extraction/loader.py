"""One loader for all backbones: each image is read and decoded once, and leaves as each network's pixels.

The loader has a pool of threads. In a short job they decode by themselves. In a long one each starts a child
process, and hands its pieces over as soon as that is ready, so that decoding is not bound by the GIL. This
module does not import torch.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from farfield.errors import FarfieldError
from farfield.features.extraction.loader_process import DecodingProcess, pack_views
from farfield.features.extraction.pieces import Decoded, Images, Piece, cut_into_pieces, decode_piece
from farfield.features.extraction.views import View

Block = tuple[Images, Collection[int]]
"""Some images, and the numbers of the views that are wanted of them."""

_WORTH_PROCESSES = 256  # images in one call
_MOST_PIECE_IMAGES = 16


class Loader:
    """Makes `views` of images with so many `workers`, or with 0 in the caller's thread.

    Workers run ahead of the caller, across blocks, by about `ahead` images. Close it to end its processes.
    """

    def __init__(self, views: Sequence[View], workers: int, ahead: int = 0) -> None:
        self._views, self._workers = list(views), workers
        self._pieces_ahead = 2 * workers + ahead // _MOST_PIECE_IMAGES
        self._threads = ThreadPoolExecutor(max(workers, 1), "farfield-loader")
        self._packed_views: bytes | None = None
        self._processes: dict[int, DecodingProcess] = {}  # by the thread that each serves
        self._closed = False

    def load(self, blocks: Iterable[Block]) -> Generator[Iterator[Decoded], None, None]:
        """Yield an iterator of each block's decoded pieces. Use one up before taking the next."""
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

    def _decode_ahead(self, blocks: Iterable[Block]) -> Generator[Decoded | None, None, None]:
        """Yield the decoded pieces in order, and None after the last of each block."""
        if not self._workers:
            yield from (task and task() for task in self._tasks(blocks))
            return
        queue: deque[Future[Decoded] | None] = deque()
        try:
            for task in self._tasks(blocks):
                queue.append(task and self._threads.submit(task))
                if len(queue) > self._pieces_ahead:
                    yield _result(queue.popleft())
            while queue:
                yield _result(queue.popleft())
        finally:
            for future in filter(None, queue):
                future.cancel()

    def _tasks(self, blocks: Iterable[Block]) -> Iterator[Callable[[], Decoded] | None]:
        seen = 0
        for images, wanted in blocks:
            if self._workers and seen < _WORTH_PROCESSES <= seen + len(images):
                self._packed_views = self._packed_views or pack_views(self._views)
            seen += len(images)
            size = min(_MOST_PIECE_IMAGES, 1 + len(images) // (4 * max(self._workers, 1)))
            for piece in cut_into_pieces(images, size):
                yield functools.partial(self._decode, piece, wanted)
            yield None

    def _decode(self, piece: Piece, wanted: Collection[int]) -> Decoded:
        """Decode in this thread's process if that is ready, and else in the thread itself."""
        thread = threading.get_ident()
        if self._packed_views and thread not in self._processes:
            self._processes[thread] = DecodingProcess(self._views, self._packed_views)
        if (process := self._processes.get(thread)) and process.is_ready():
            try:
                return process.decode(piece, wanted)
            except OSError:  # it was killed; the next piece starts another
                self._processes.pop(thread).stop()
                if self._closed:
                    raise FarfieldError("The loader was closed.") from None
        return decode_piece(piece, {number: self._views[number] for number in wanted})


def _until_none(piece: Decoded | None, stream: Iterator[Decoded | None]) -> Iterator[Decoded]:
    while piece is not None:
        yield piece
        piece = next(stream)


def _result(future: Future[Decoded] | None) -> Decoded | None:
    return future.result() if future else None
