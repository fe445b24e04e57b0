"""Finding texts that are nearly the same, without comparing every pair."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from tracelake.sandbox.environment import Task

NEAR = 0.9
_WORDS = 5
Shingles = set[tuple[str, ...]]


def task_text(task: Task) -> str:
    return f"{task.prompt} {json.dumps(task.artifact, sort_keys=True, ensure_ascii=False)}".replace("\\n", " ")


class NearCopies:
    """A near copy lacks at most 1 - NEAR of a text's shingles, so it is enough to index that many of the rarest."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._shingles = {name: _shingles(text) for name, text in texts.items()}
        counts = Counter(shingle for each in self._shingles.values() for shingle in each)
        self._index: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name, each in self._shingles.items():
            for shingle in sorted(each, key=counts.__getitem__)[: len(each) - math.floor(NEAR * len(each)) + 1]:
                self._index[shingle].append(name)

    def of(self, text: str) -> Iterator[tuple[str, float]]:
        """The indexed texts that are near it, each with the Jaccard similarity."""
        own = _shingles(text)
        for name in sorted({name for shingle in own & self._index.keys() for name in self._index[shingle]}):
            shared = len(own & self._shingles[name])
            if (likeness := shared / (len(own) + len(self._shingles[name]) - shared)) >= NEAR:
                yield name, likeness


def _shingles(text: str) -> Shingles:
    words = re.findall(r"\w+|\*", text.casefold())
    return {tuple(words[first : first + _WORDS]) for first in range(max(1, len(words) - _WORDS + 1))}
