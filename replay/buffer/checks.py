"""Cheap Arrow checks on a training batch, just before it is used."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tracelake.core.errors import TracelakeError
from tracelake.stream.episode_record import Segment


@dataclass(frozen=True)
class BatchRow:
    episode_id: str
    segment: Segment
    reward: float | None
    advantage: float = 0.0


def check_batch(rows: Sequence[BatchRow], vocabulary_size: int, *, sampled: bool) -> None:
    """Stop the run, naming the episode and the fault, rather than learn from a bad row."""
    ids = pa.array([row.segment.token_ids for row in rows], pa.list_(pa.int64()))
    mask = pa.array([row.segment.action_mask for row in rows], pa.list_(pa.bool_()))
    logprobs = pa.array([row.segment.logprobs for row in rows], pa.list_(pa.float64()))
    rewards = pa.array([row.reward for row in rows], pa.float64())
    actions = pa.array([sum(row.segment.action_mask) for row in rows], pa.int32())

    def require(holds: pa.Array, fault: str, lists: pa.Array | None = None) -> None:
        if (index := pc.index(pc.fill_null(holds, False), False).as_py()) >= 0:
            row = index if lists is None else pc.list_parent_indices(lists)[index].as_py()
            raise TracelakeError(f"episode {rows[row].episode_id} cannot be trained on: {fault}")

    def within(values: pa.Array, low: float, high: float) -> pa.Array:
        return pc.and_(pc.greater_equal(values, low), pc.less_equal(values, high))

    if sampled:
        require(pc.is_finite(rewards), "its reward is not a finite number")
        require(within(rewards, 0, 1), "its reward is not between 0 and 1")
    require(pc.is_finite(pa.array([row.advantage for row in rows], pa.float64())), "its advantage is not finite")
    require(pc.equal(pc.list_value_length(ids), pc.list_value_length(mask)), "its mask does not fit its ids")
    require(pc.greater(actions, 0), "it has no action token")
    require(pc.invert(pc.list_element(mask, 0)), "it begins with an action token")
    require(within(ids.flatten(), 0, vocabulary_size - 1), "a token id is not in the vocabulary", ids)
    if sampled:
        require(pc.equal(pc.list_value_length(logprobs), actions), "it lacks a log-prob for each action token")
        require(within(logprobs.flatten(), -1e9, 0), "a log-prob is positive or not finite", logprobs)
