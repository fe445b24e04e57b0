"""A bounded memory of results that would be costly to work out again."""

from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Holds the entries last used that weigh `size` together, and about twice that at most. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size, self._weight = size, 0
        self._newer: dict[Key, tuple[Value, int]] = {}
        self._older: dict[Key, tuple[Value, int]] = {}

    def get(self, key: Key) -> Value | None:
        if (entry := self._newer.get(key)) is None and (entry := self._older.get(key)):
            self.add(key, *entry)
        return entry[0] if entry else None

    def add(self, key: Key, value: Value, weight: int = 1) -> None:
        if self._weight >= self._size:
            self._older, self._newer, self._weight = self._newer, {}, 0
        self._newer[key] = value, weight
        self._weight += weight
