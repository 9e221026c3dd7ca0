"""A child process that decodes chunks for the loader, and the parent's handle on it.

It is a plain subprocess, so it also starts from a daemonic Dask worker, a notebook, or a script without a
`__main__` guard, where `multiprocessing` does not. It imports torch only for a view that needs it.
"""

import contextlib
import logging
import os
import pickle
import socket
import struct
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from farfield._utils import children
from farfield.features.extraction.chunks import (
    Chunk,
    DecodedChunk,
    GivenPicture,
    InputView,
    decode_chunk,
    example_image,
)

_MAX_VIEW_BYTES = 16 << 20  # a larger transform has a network in its closure
_LENGTH = struct.Struct("<Q")
_ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

log = logging.getLogger(__name__)


def pack_views(views: Sequence[InputView]) -> bytes | None:
    """Pickle the views for a child process. Return None if a user's transform cannot be pickled.

    Users' modules are pickled by value, since a file may have changed, or a factory may have set globals.
    """
    for module in list(sys.modules.values()):
        if "__farfield_digest__" in getattr(module, "__dict__", ()):
            cloudpickle.register_pickle_by_value(module)
    try:
        packed: bytes = cloudpickle.dumps(list(views))
    except Exception:
        log.debug("Images are decoded in threads, since a transform cannot be pickled.", exc_info=True)
        return None
    return packed if len(packed) <= _MAX_VIEW_BYTES else None


class DecodingProcess:
    """One child, for one thread to use. Its methods raise `OSError` once the child is gone."""

    def __init__(self, views: Sequence[InputView], packed: bytes) -> None:
        self._views, self._packed = views, packed
        self._matches_parent: bool | None = None
        self._socket, childs_end = socket.socketpair()
        self._socket.settimeout(None)
        with childs_end, Path(os.devnull).open("wb") as nowhere:
            self._child = children.spawn(
                __name__,
                str(childs_end.fileno()),
                env={**children.KEEP_FREED_MEMORY, **_ONE_CORE},
                output=nowhere,
                pass_fds=[childs_end.fileno()],
            )

    def is_ready(self) -> bool:
        """Return whether the child has started, and decodes an example exactly as this process does."""
        if self._matches_parent is None:
            try:
                if self._packed:
                    _send(self._socket, self._packed)
                    self._packed = b""
                self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                self._matches_parent = _same_pixels(_receive(self._socket), _decode_example(self._views))
            except BlockingIOError:
                return False
            except OSError:
                self._matches_parent = False
            if not self._matches_parent:
                log.debug("Images are decoded in a thread, since a child cannot repeat the transforms.")
                self.stop()
        return self._matches_parent

    def decode(self, chunk: Chunk, wanted: Collection[int]) -> DecodedChunk:
        _send(self._socket, (chunk, wanted))
        reply: DecodedChunk | Exception = _receive(self._socket)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> None:
        """End the child, from any thread. A thread that waits for its reply gets an `OSError`."""
        self._child.kill()

    def stop(self) -> None:
        children.stop(self._child)
        self._socket.close()


def _decode_example(views: Sequence[InputView]) -> DecodedChunk:
    return decode_chunk({0: GivenPicture(example_image())}, dict(enumerate(views)))


def _same_pixels(first: DecodedChunk, second: DecodedChunk) -> bool:
    return first.pixels.keys() == second.pixels.keys() and all(
        np.array_equal(pixels, second.pixels[number]) for number, pixels in first.pixels.items()
    )


def _send(channel: socket.socket, message: object) -> None:
    """Send a pickle, and after it the memory of its arrays, which is not copied on the way."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    header = pickle.dumps((pickled, [buffer.raw().nbytes for buffer in buffers]))
    channel.sendall(_LENGTH.pack(len(header)) + header)
    for buffer in buffers:
        channel.sendall(buffer.raw())


def _receive(channel: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    pickled, sizes = pickle.loads(_read(channel, length))
    memory, ends = _read(channel, sum(sizes)), np.cumsum(sizes)
    return pickle.loads(
        pickled, buffers=[memory[end - size : end] for size, end in zip(sizes, ends, strict=True)]
    )


def _read(channel: socket.socket, size: int) -> memoryview:
    """Read exactly `size` bytes. As a rule that is one call, which does not hold the GIL."""
    memory = rest = np.empty(size, np.uint8).data
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("The other process has ended.")
        rest = rest[count:]
    return memory


def _serve(channel: socket.socket) -> None:
    views = pickle.loads(_receive(channel))
    _send(channel, _decode_example(views))
    while True:
        chunk, wanted = _receive(channel)
        try:
            reply: DecodedChunk | Exception = decode_chunk(
                chunk, {number: views[number] for number in wanted}
            )
        except Exception as error:
            reply = error
        _send(channel, reply)


if __name__ == "__main__":
    children.end_with_parent()
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
