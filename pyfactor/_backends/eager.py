"""What the libraries share that launch each kernel from Python: CuPy and PyTorch."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from .base import Array

_MOST_KEPT_BYTES, _MOST_KEPT = 2**26, 1024


class Constants:
    """Arrays that would take several launches to make again, in a bounded amount of memory."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Array] = {}
        self._bytes = 0

    def get(self, key: Hashable, make: Callable[[], Array]) -> Array:
        x = self._kept.get(key)
        if x is None:
            x = make()
            if x.nbytes <= _MOST_KEPT_BYTES // 2:
                if self._bytes + x.nbytes > _MOST_KEPT_BYTES or len(self._kept) >= _MOST_KEPT:
                    self._kept, self._bytes = {}, 0
                self._kept[key] = x
                self._bytes += x.nbytes
        return x


class Override:
    """A block in which a setting has our `value`.

    The library has one such setting for all threads, so the last to leave restores it.
    """

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
        self._read, self._write, self._value, self._saved = read, write, value, value
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._saved = self._read()
                self._write(self._value)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._write(self._saved)
