"""Long texts and lists of ids that mostly begin alike."""

from typing import Generic, Self, TypeVar

Items = TypeVar("Items", str, list[int])


def shared_length(one: Items, other: Items) -> int:
    low, high = 0, min(len(one), len(other))
    if one[:high] == other[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle)
    return low


class Edited(Generic[Items]):
    """One version of a sequence whose end keeps changing. Once a later one is made, it holds only its own change."""

    def __init__(self, tail: Items, earlier: "Edited[Items] | None" = None, kept: int = 0) -> None:
        self._tail: Items = tail
        self._earlier: Edited[Items] | None = earlier if kept else None
        self._kept = kept
        self._whole: Items | None = earlier.whole[:kept] + tail if earlier else tail

    @property
    def whole(self) -> Items:
        if self._whole is None:
            whole, version, end = self._tail, self._earlier, self._kept
            while version:
                if end > version._kept:
                    whole, end = version._tail[: end - version._kept] + whole, version._kept
                version = version._earlier
            self._whole = whole
        return self._whole

    def then(self, kept: int, tail: Items) -> Self:
        """The next version: the first `kept` items, and then `tail`."""
        later, self._whole = type(self)(tail, self, kept), None
        return later

    def plus(self, tail: Items) -> Self:
        return self.then(len(self.whole), tail)

    def changed_to(self, whole: Items) -> Self:
        return self.then(kept := shared_length(self.whole, whole), whole[kept:])
