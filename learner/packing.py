"""Laying segments out as microbatches, so that what several of them begin with is computed once.

A row is a tree, written depth first. The segments "A B C" and "A B D" make the row "A B C D", in which D has the
position of C and cannot see it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from tracelake.policy.prefill import shared_length
from tracelake.stream.recording import Segment

# Attention costs the square of a row's length, so a tree may grow only to this many times a segment.
_MAX_GROWTH = 4


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """For each token, the place after its last descendant."""
    path: list[int] = field(default_factory=list)
    """The places of the last segment's tokens."""
    reads: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)

    def add(self, segment: Segment, shared: int, first_place: int) -> None:
        start, new = len(self.ids), segment.token_ids[shared:-1]
        self.path = [*self.path[:shared], *range(start, start + len(new))]
        self.ids += new
        self.positions += range(shared, shared + len(new))
        self.ends += [0] * len(new)
        for place in self.path:
            self.ends[place] = len(self.ids)
        # The logits at one place score the token at the next.
        actions = [index for index, is_action in enumerate(segment.action_mask) if is_action]
        self.reads += [self.path[index - 1] for index in actions]
        self.targets += [segment.token_ids[index] for index in actions]
        self.places += range(first_place, first_place + len(actions))


@dataclass(frozen=True)
class Microbatch:
    ids: Tensor
    """[row, token]. Padding is on the right, where causal attention hides it."""
    tree: tuple[Tensor, Tensor] | None
    """Each token's position, and the place after its last descendant. None if no row branches."""
    reads: tuple[Tensor, Tensor]
    """[action token]: the row and the place whose output scores it."""
    targets: Tensor
    places: Tensor
    """[action token]: its index among the action tokens of all the segments, in their order."""

    @classmethod
    def of(cls, rows: Sequence[_Row], device: torch.device) -> Self:
        width = max(len(row.ids) for row in rows)

        def padded(lists: list[list[int]], filler: int) -> Tensor:
            return torch.tensor([each + [filler] * (width - len(each)) for each in lists], device=device)

        def joined(lists: list[list[int]]) -> Tensor:
            return torch.tensor([item for each in lists for item in each], dtype=torch.long, device=device)

        branches = any(len(row.path) < len(row.ids) for row in rows)
        return cls(
            padded([row.ids for row in rows], 0),
            (padded([row.positions for row in rows], 0), padded([row.ends for row in rows], width))
            if branches
            else None,
            (joined([[index] * len(row.reads) for index, row in enumerate(rows)]), joined([row.reads for row in rows])),
            joined([row.targets for row in rows]),
            joined([row.places for row in rows]),
        )

    @classmethod
    def filler(cls, device: torch.device) -> Self:
        """For a rank with nothing left to do, which must still take part in each pass. It has no places."""
        return cls.of([_Row([0], [0], [1], [0], [0], [0], [])], device)

    def model_inputs(self) -> dict[str, Tensor]:
        if self.tree is None:
            return {"input_ids": self.ids}
        positions, ends = self.tree
        return {"input_ids": self.ids, "position_ids": positions, "attention_mask": tree_mask(ends)}


def tree_mask(ends: Tensor) -> Tensor:
    """[row, 1, token, token seen], to be added to attention scores: a token sees itself and its ancestors."""
    places = torch.arange(ends.shape[1], device=ends.device)
    seen = (places[:, None] >= places) & (places[:, None] < ends[:, None, :])
    return torch.where(seen, 0.0, -torch.inf)[:, None]


def pack(segments: Sequence[Segment], max_tokens: int, *, trees: bool) -> Iterator[list[_Row]]:
    """Rows of like length go together, so that little is padding."""
    batch: list[_Row] = []
    for row in sorted(_rows(segments, max_tokens, trees), key=lambda row: -len(row.ids)):
        if batch and (len(batch) + 1) * len(batch[0].ids) > max_tokens:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _rows(segments: Sequence[Segment], max_tokens: int, trees: bool) -> list[_Row]:
    first_places = [0, *accumulate(sum(segment.action_mask) for segment in segments)]
    rows: list[_Row] = []
    last: list[int] = []
    for index in sorted(range(len(segments)), key=lambda index: segments[index].token_ids[:-1]):
        inputs = segments[index].token_ids[:-1]
        shared = shared_length([last, inputs]) if trees else 0
        grown = len(rows[-1].ids) + len(inputs) - shared if rows else 0
        worth_it = 4 * shared >= len(inputs) and grown <= min(max_tokens, _MAX_GROWTH * len(inputs))
        if not (worth_it or shared == len(inputs)):
            rows.append(_Row())
            shared = 0
        rows[-1].add(segments[index], shared, first_places[index])
        last = inputs
    return rows
