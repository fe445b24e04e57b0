"""Token sequences as the local sampler holds them, and what it asks of a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

Tokens = str
"""One character for each id, since strings are hashed, sorted, compared and searched far faster than lists."""


def as_tokens(ids: Iterable[int]) -> Tokens:
    return "".join(map(chr, ids))


class Read(NamedTuple):
    tokens: Tokens
    wanted: int
    """For how many of the last tokens the logits are wanted."""
    keys: Sequence[str]
    """The episodes that have this sequence."""


class Decoder(ABC):
    """Valid until the weights change."""

    takes_drafts = False
    keeps_states = False
    """Whether a sequence can join the batch without all others being read again."""

    @abstractmethod
    def read(self, reads: Sequence[Read]) -> Tensor:
        """[wanted token, vocabulary]. The reads are sorted."""

    @abstractmethod
    def room(self, length: int) -> int:
        """How many sequences of this length to decode at once."""

    @abstractmethod
    def forget(self, key: str) -> None: ...
