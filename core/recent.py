"""A bounded memory of results that would be costly to work out again."""

from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Holds the last entries that weigh `size` together, and about twice that at most. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size, self._weight = size, 0
        self._newer: dict[Key, Value] = {}
        self._older: dict[Key, Value] = {}

    def get(self, key: Key) -> Value | None:
        return self._newer.get(key) or self._older.get(key)

    def add(self, key: Key, value: Value, weight: int = 1) -> None:
        if self._weight >= self._size:
            self._older, self._newer, self._weight = self._newer, {}, 0
        self._newer[key] = value
        self._weight += weight
