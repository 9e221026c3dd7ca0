"""A child process that decodes pieces for the loader, and the parent's handle on it.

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
from farfield.features.extraction.pieces import Decoded, GivenPicture, Piece, decode_piece
from farfield.features.extraction.views import View, example_image

_MOST_VIEW_BYTES = 16 << 20  # a larger transform has a network in its closure
_LENGTH = struct.Struct("<Q")
_ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

log = logging.getLogger(__name__)


def pack_views(views: Sequence[View]) -> bytes | None:
    """The views as a child takes them, or None if a user's transform cannot be sent.

    Users' modules go by value, since their files may have changed, or their factories set their globals.
    """
    for module in list(sys.modules.values()):
        if "__farfield_digest__" in getattr(module, "__dict__", ()):
            cloudpickle.register_pickle_by_value(module)
    try:
        packed: bytes = cloudpickle.dumps(list(views))
    except Exception:
        log.debug("Images are decoded in threads, since a transform cannot be pickled.", exc_info=True)
        return None
    return packed if len(packed) <= _MOST_VIEW_BYTES else None


class DecodingProcess:
    """One child, for one thread to use. Its methods raise `OSError` once the child is gone."""

    def __init__(self, views: Sequence[View], packed: bytes) -> None:
        self._views, self._packed = views, packed
        self._is_faithful: bool | None = None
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
        """Whether the child has started, and makes the same views of an example as this process does."""
        if self._is_faithful is None:
            try:
                if self._packed:
                    _send(self._socket, self._packed)
                    self._packed = b""
                self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                self._is_faithful = _same_pixels(_receive(self._socket), _decode_example(self._views))
            except BlockingIOError:
                return False
            except OSError:
                self._is_faithful = False
            if not self._is_faithful:
                log.debug("Images are decoded in a thread, since a child cannot repeat the transforms.")
                self.stop()
        return self._is_faithful

    def decode(self, piece: Piece, wanted: Collection[int]) -> Decoded:
        _send(self._socket, (piece, wanted))
        reply: Decoded | Exception = _receive(self._socket)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> None:
        """End the child, from any thread. One that waits for its reply gets an `OSError`."""
        self._child.kill()

    def stop(self) -> None:
        children.stop(self._child)
        self._socket.close()


def _decode_example(views: Sequence[View]) -> Decoded:
    return decode_piece({0: GivenPicture(example_image())}, dict(enumerate(views)))


def _same_pixels(first: Decoded, second: Decoded) -> bool:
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
        piece, wanted = _receive(channel)
        try:
            reply: Decoded | Exception = decode_piece(piece, {number: views[number] for number in wanted})
        except Exception as error:
            reply = error
        _send(channel, reply)


if __name__ == "__main__":
    children.end_with_parent()
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
