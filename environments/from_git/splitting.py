"""Splits by time. A workspace holds every earlier fix and its tests, so training must come first in the history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracelake.core.types import Split

_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Footprint:
    """Enough of a task to tell whether another gives its answer away."""

    change: str
    """A hash of the lines that the fix adds and removes, which a cherry-pick shares."""
    before: frozenset[str]
    """The ids of the workspace's files."""
    after: frozenset[str]
    """Those of the code that the fix writes."""

    def gives_away(self, later: "Footprint") -> bool:
        """As when the later commit is a backport, or undoes a regression."""
        return later.change == self.change or (bool(later.after) and later.after <= self.before)


def repeats(oldest_first: Sequence[Footprint]) -> Iterator[tuple[int, int]]:
    """The position of each task that an earlier one gives away, and that one's."""
    for later, task in enumerate(oldest_first):
        earlier = next((index for index in range(later) if oldest_first[index].gives_away(task)), None)
        if earlier is not None:
            yield later, earlier


def splits(count: int) -> list[Split]:
    """Oldest first. Two tasks are enough for a test split, and three for all."""
    held_out = max(1, round(count * _HELD_OUT_SHARE))
    validation, test = held_out * (count > 2), held_out * (count > 1)
    sizes: dict[Split, int] = {"train": count - validation - test, "validation": validation, "test": test}
    return [split for split, size in sizes.items() for _ in range(size)]
