"""Laying segments out as microbatches, so that what several of them begin with is computed once.

A row is a tree, written depth first. The segments "A B C" and "A B D" make the row "A B C D", in which D has the
position of C and cannot see it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress, count, pairwise
from typing import Self

import torch
from torch import Tensor

from tracelake.core.sequences import shared_length
from tracelake.learner.network.tree_attention import TreeMask
from tracelake.stream.episode_record import Segment

# Attention spreads a tree out again, to at most this many times the tokens of a microbatch.
_MAX_SPREAD = 2
# A long episode whose template rewrites history is a trunk with a short branch at each turn. Its rows may be this many
# times as long as the trunk, which no bound on a microbatch can cut anyway.
_MAX_GROWTH = 1.5


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)
    """The places of each branch's tokens, from the root."""
    scored: dict[tuple[int, int], int] = field(default_factory=dict)
    """Each different place to read with its target, numbered in order."""
    copies: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    is_wide: bool = False

    def add(self, segment: Segment, shared: int, first_place: int) -> None:
        start, new = len(self.ids), segment.token_ids[shared:-1]
        path = [*(self.paths[-1][:shared] if shared else ()), *range(start, start + len(new))]
        if self.paths and shared == len(self.paths[-1]):
            self.paths.pop()
        self.paths.append(path)
        self.ids += new
        self.positions += range(shared, shared + len(new))
        # The logits at one place score the token at the next.
        actions = [*compress(count(), segment.action_mask)]
        pairs = ((path[index - 1], segment.token_ids[index]) for index in actions)
        self.copies += [self.scored.setdefault(pair, len(self.scored)) for pair in pairs]
        self.places += range(first_place, first_place + len(actions))


@dataclass(frozen=True)
class Microbatch:
    ids: Tensor
    """[row, token]. Padding is on the right, where causal attention hides it."""
    tree: tuple[Tensor, TreeMask] | None
    """Each token's position, and the branches. None if no row branches."""
    reads: Tensor
    """[different action token]: the token, counted through all rows, whose output scores it."""
    targets: Tensor
    copies: Tensor
    """[action token]: which of the different ones it is. Attempts at one task share most of theirs."""
    places: Tensor
    """[action token]: its index among the action tokens of all the segments, in their order."""
    paths: list[list[int]]
    """In a tree, the places of each branch's tokens, from the root."""

    @classmethod
    def of(cls, rows: Sequence[_Row], device: torch.device) -> Self:
        width = max(len(row.ids) for row in rows)

        def joined(lists: list[list[int]]) -> Tensor:
            return torch.tensor([item for each in lists for item in each], dtype=torch.long, device=device)

        branches, firsts = len(rows[0].paths) > 1, accumulate((len(row.scored) for row in rows), initial=0)
        return cls(
            torch.tensor([row.ids + [0] * (width - len(row.ids)) for row in rows], device=device),
            (joined([rows[0].positions])[None], TreeMask.of(rows[0].paths, device, wide=rows[0].is_wide))
            if branches
            else None,
            joined([[index * width + place for place, _ in row.scored] for index, row in enumerate(rows)]),
            joined([[target for _, target in row.scored] for row in rows]),
            joined([[first + copy for copy in row.copies] for first, row in zip(firsts, rows, strict=False)]),
            joined([row.places for row in rows]),
            rows[0].paths,
        )

    @classmethod
    def filler(cls, device: torch.device) -> Self:
        """For a rank with nothing left to do, which must still take part in each pass. It has no places."""
        return cls.of([_Row([0], [0], [[0]], {(0, 0): 0})], device)

    @classmethod
    def probe(cls, ids: list[int], device: torch.device) -> Self:
        """Every token's output is read."""
        places = list(range(len(ids)))
        return cls.of([_Row(ids, places, [places], {pair: pair[0] for pair in enumerate(ids)}, places, places)], device)

    def model_inputs(self) -> dict[str, Tensor]:
        if self.tree is None:
            return {"input_ids": self.ids}
        return {"input_ids": self.ids, "position_ids": self.tree[0], "attention_mask": self.tree[1]}


def pack(
    segments: Sequence[Segment], max_tokens: int, *, trees: bool, rope_boundary: int | None = None
) -> list[list[_Row]]:
    """Each microbatch is one tree or, for a model that cannot read one, plain rows of like length."""
    first_places = [0, *accumulate(sum(segment.action_mask) for segment in segments)]
    placed = list(zip(segments, first_places, strict=False))
    batches: list[list[_Row]] = []
    for side in _sides(placed, rope_boundary) if rope_boundary else [placed]:
        batches += [[row] for row in _trees(side, max_tokens)] if trees else _plain(side, max_tokens)
    return batches


def _sides(placed: list[tuple[Segment, int]], boundary: int) -> list[list[tuple[Segment, int]]]:
    """Under LongRoPE, a token that was sampled within the boundary must be scored in a pass that ends there too."""
    short, long = [], []
    for segment, first_place in placed:
        early, late = segment.action_mask[: boundary + 1], segment.action_mask[boundary + 1 :]
        if any(early):
            short.append((Segment(segment.token_ids[: boundary + 1], early), first_place))
        if any(late):
            long.append((Segment(segment.token_ids, [False] * len(early) + late), first_place + sum(early)))
    return [short, long]


def _trees(placed: list[tuple[Segment, int]], max_tokens: int) -> list[_Row]:
    placed = sorted(placed, key=lambda each: each[0].token_ids[:-1])
    inputs = chain([[]], (segment.token_ids[:-1] for segment, _ in placed))
    sizes = [(shared_length(last, each), len(each)) for last, each in pairwise(inputs)]
    narrow = _starts(sizes, lambda ids, paths, width: ids <= max_tokens and paths * width <= _MAX_SPREAD * max_tokens)
    wide = _starts(sizes, lambda ids, _, width: ids <= max(max_tokens, _MAX_GROWTH * width))
    # Wide rows compute their attention twice, so they must save much.
    repeated_in = [sum(sizes[each][0] for each in starts) for starts in (narrow, wide)]
    is_wide = repeated_in[0] > 2 * repeated_in[1] + sum(length - shared for shared, length in sizes)
    rows: list[_Row] = []
    for index, ((segment, first_place), (shared, _)) in enumerate(zip(placed, sizes, strict=True)):
        if starts_row := index in (wide if is_wide else narrow):
            rows.append(_Row(is_wide=is_wide))
        rows[-1].add(segment, 0 if starts_row else shared, first_place)
    return rows


def _starts(sizes: list[tuple[int, int]], fits: Callable[[int, int, int], bool]) -> set[int]:
    """The segments that begin a row, given what each shares with the one before, and its length."""
    starts, ids, paths, width = set[int](), 0, 0, 0
    for index, (shared, length) in enumerate(sizes):
        if starts and fits(ids + length - shared, paths + 1, max(width, length)):
            ids, paths, width = ids + length - shared, paths + (shared < sizes[index - 1][1]), max(width, length)
        else:
            starts.add(index)
            ids, paths, width = length, 1, length
    return starts


def _plain(placed: list[tuple[Segment, int]], max_tokens: int) -> list[list[_Row]]:
    batches: list[list[_Row]] = []
    for segment, first_place in sorted(placed, key=lambda each: -len(each[0].token_ids)):
        if not batches or (len(batches[-1]) + 1) * len(batches[-1][0].ids) > max_tokens:
            batches.append([])
        batches[-1].append(_Row())
        batches[-1][-1].add(segment, 0, first_place)
    return batches
