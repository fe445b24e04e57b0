"""Which recorded episodes may be trained on. It goes by the signed events, never by a derived table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tracelake.core.types import Split
from tracelake.lakehouse.lake import Lake
from tracelake.replay.corrections.standing import Standing
from tracelake.stream.control_events import EpisodeRef, EpisodesLabelled
from tracelake.stream.episode_events import Revisions
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.reward import RewardWeights


@dataclass
class Admission:
    lake: Lake
    revisions: Mapping[str, Revisions]
    """By environment."""
    weights: RewardWeights
    tokenizer_hash: str | None = None
    """None for demonstrations, which are text."""
    _held_out: Collection[tuple[str, str]] | None = None
    _splits: dict[str, Split | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.standing = Standing(self.lake)

    def admit_foreign(self, held_out: Collection[tuple[str, str]]) -> None:
        """Let other agents' episodes be demonstrations, unless they name one of these environments and tasks."""
        self._held_out = held_out
        for payload in self.lake.trusted_payloads(EpisodesLabelled):
            if payload.split:
                unsettled = (each for each in payload.episode_ids if self._splits.get(each, "train") == "train")
                self._splits |= dict.fromkeys(unsettled, payload.split)

    def read(self, episodes: Sequence[EpisodeRef], left_out: Counter[str]) -> dict[str, EpisodeRecord]:
        """The episodes that may be used, in the order given. The others are counted in `left_out`."""
        hashes, admitted = {each.episode_id: each.hash for each in episodes}, {}
        records = self.lake.records(hashes, hashes)
        self.standing.update()
        for each in episodes:
            record = records.get(each.episode_id)
            if record is None or record.last.hash != each.hash:
                left_out["unverified"] += 1
            elif reason := self.standing.bar(each.episode_id) or self._refusal(record):
                left_out[reason] += 1
            else:
                admitted[each.episode_id] = record
        return admitted

    def _refusal(self, record: EpisodeRecord) -> str | None:
        started, ended = record.started, record.ended
        refusals = {
            "not_train_split": (started.split or self._splits.get(record.id)) != "train",
            "quarantined": ended.contained is False,
        }
        if record.is_foreign:
            refusals |= {
                # It has no log-probs, so only imitation can use it, and only when a config asks.
                "another_agents": self._held_out is None or self.tokenizer_hash is not None,
                "held_out_task": (started.environment, started.task_id) in (self._held_out or ()),
                "no_actions": not record.turns,
                "has_sub_agents": any(turn.action.agent for turn in record.turns),
            }
        else:
            refusals |= {
                "no_reward": ended.reward is None,
                "no_actions": not record.turns,
                "other_revision": started.revisions != self.revisions.get(started.environment or ""),
                "other_reward": started.reward_weights != vars(self.weights),
                "other_tokenizer": self.tokenizer_hash not in (None, started.tokenizer_hash),
                "failed_demonstration": self.tokenizer_hash is None and not ended.success,
            }
        return next((reason for reason, applies in refusals.items() if applies), None)
