"""Progress of long work. Code reports it here, and whoever is listening shows it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta

Advance = Callable[[int], None]
Listener = Callable[[str, int, str], AbstractContextManager[Advance]]

_listeners: list[Listener] = []


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Register a listener, which `tracking` calls with the label, total and unit of each task."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextlib.contextmanager
def tracking(label: str, total: int, unit: str) -> Iterator[Advance]:
    """Announce a task to the listeners, and yield a function to call with each amount that gets done."""
    with contextlib.ExitStack() as stack:
        followers = [stack.enter_context(listen(label, total, unit)) for listen in list(_listeners) if total]

        def advance(amount: int) -> None:
            for follow in followers:
                follow(amount)

        yield advance


class Pace:
    """A task's progress. `str()` gives the count, the rate and the time left."""

    def __init__(self, total: int, unit: str) -> None:
        self.total, self.unit, self.done = total, unit, 0
        self._began = self._shown = time.monotonic()

    def due(self, seconds: float) -> bool:
        """Return True at most once in `seconds`, to limit how often progress is shown."""
        if time.monotonic() - self._shown < seconds:
            return False
        self._shown = time.monotonic()
        return True

    def __str__(self) -> str:
        text = f"{self.done:,}/{self.total:,} {self.unit}"
        if not self.done:
            return text
        rate = self.done / max(time.monotonic() - self._began, 1e-9)
        left = timedelta(seconds=round((self.total - self.done) / rate))
        return f"{text}, {rate:,.{0 if rate >= 10 else 2}f}/s, {left} left"
