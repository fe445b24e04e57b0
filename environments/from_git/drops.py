"""Why a commit gives no task."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from tracelake.core.types import Settings, Text

Reason = Literal[
    "merge",
    "no parent",
    "message does not match",
    "changes no test",
    "changes no code",
    "unsupported file",
    "too large",
    "unreadable",
    "message says too little",
    "dependencies",
    "tests do not finish",
    "tests fail after the fix",
    "tests pass before the fix",
    "flaky",
    "reference fails",
    "repeats an earlier task",
]


class Unfit(Exception):
    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, " ".join(detail.split())[:500]


class Drop(Settings):
    commit: str
    subject: Text
    reason: Reason
    detail: Text


def by_reason(drops: Iterable[Drop]) -> dict[str, int]:
    return dict(Counter(each.reason for each in drops).most_common())
