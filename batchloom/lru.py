"""A least-recently-used cache, for open files and for small pieces of them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LRUCache(Generic[Value]):
    """Holds values whose sizes add up to at most `capacity`. Safe from any thread.

    Without `size_of`, each value counts as one. An evicted value is only let go, never closed: another thread may
    still be using it.
    """

    def __init__(self, capacity: int, size_of: Callable[[Value], int] = lambda value: 1) -> None:
        self._capacity = capacity
        self._size_of = size_of
        self._size = 0
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get_many(self, keys: Sequence[Hashable]) -> list[Value | None]:
        """The value of each key, or None where there is none."""
        with self._lock:
            for key in filter(self._values.__contains__, keys):
                self._values.move_to_end(key)
            return list(map(self._values.get, keys))

    def get_or_create(self, key: Hashable, create: Callable[[], Value]) -> Value:
        """`create` runs outside the lock, so that one slow file does not hold up the others."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        return self.setdefault(key, create())

    def setdefault(self, key: Hashable, value: Value) -> Value:
        """Add the value unless the key has one already, and return the key's value."""
        evicted = []
        with self._lock:
            if key in self._values:
                return self._values[key]
            self._values[key] = value
            self._size += self._size_of(value)
            while self._size > self._capacity:
                evicted.append(self._values.popitem(last=False)[1])
                self._size -= self._size_of(evicted[-1])
        evicted.clear()  # a file closes with its last reference, which must not happen under the lock
        return value

    def pop(self, key: Hashable) -> Value | None:
        """Remove a key, and return its value if it had one."""
        with self._lock:
            if key not in self._values:
                return None
            value = self._values.pop(key)
            self._size -= self._size_of(value)
        return value

    def pop_all(self) -> list[Value]:
        """Empty the cache, and return what it held."""
        with self._lock:
            values = list(self._values.values())
            self._values.clear()
            self._size = 0
        return values
