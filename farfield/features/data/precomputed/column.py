"""One array of a file, as a stream of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from farfield._utils.arrays import Array, spans
from farfield.errors import InputError

BARE = "embedding"
"""The name of an array that is alone in its file."""


@dataclass(frozen=True)
class Column:
    """One array of a file. `kind` is NumPy's letter for its type, and `blocks` yields about so many rows.

    `fill` is what unwritten rows of a zarr array read as, and `chunk_rows` how many are written together.
    """

    shape: tuple[int, ...]
    kind: str
    blocks: Callable[[int], Iterator[Array]]
    whole: Callable[[], Array]
    fill: Any = None
    chunk_rows: int = 0
    lacks_chunks: bool = False
    is_sharded: bool = False

    @property
    def may_lack_chunks(self) -> bool:
        """Whether some rows may be unwritten. A shard that exists does not show which chunks it holds."""
        return self.lacks_chunks or self.is_sharded

    @classmethod
    def of(cls, values: Array) -> "Column":
        return cls(
            values.shape,
            values.dtype.kind,
            lambda size: (values[span] for span in spans(len(values), size)),
            lambda: values,
        )

    @classmethod
    def unreadable(cls, error: InputError) -> "Column":
        """An array that raises only if it is needed."""

        def refuse(*_: int) -> Any:
            raise error

        return cls((), "O", refuse, refuse)
