"""How long work tells of itself."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, activity: str, done: int, total: int, remark: str = "") -> None:
        """With a `total` of 0, `activity` is a message."""
