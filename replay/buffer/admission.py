"""Which recorded episodes may be trained on. It goes by the signed events, never by a derived table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tracelake.core.recent import Recent
from tracelake.core.types import Split
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.watermarks import POSITION
from tracelake.stream.control_events import EpisodeRef, EpisodesLabelled, EpisodesRescored, EpisodesWithdrawn
from tracelake.stream.episode_events import Revisions
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.reward import RewardWeights

_REMEMBERED_EPISODES, _SHORT_TOKENS = 2048, 1024


@dataclass
class Admission:
    lake: Lake
    revisions: Mapping[str, Revisions]
    """By environment."""
    weights: RewardWeights
    tokenizer_hash: str | None = None
    """None for demonstrations, which are text."""
    _spoiled: dict[str, str] = field(default_factory=dict)
    _position: int = 0
    _short_ones: Recent[str, EpisodeRecord] = field(default_factory=lambda: Recent(_REMEMBERED_EPISODES))
    """By hash. Reading a short episode from the lake again would cost more than training on it."""
    _held_out: Collection[tuple[str, str]] | None = None
    _splits: dict[str, Split | None] = field(default_factory=dict)

    def admit_foreign(self, held_out: Collection[tuple[str, str]]) -> None:
        """Let other agents' episodes be demonstrations, unless they name one of these environments and tasks."""
        self._held_out = held_out
        for payload in self.lake.trusted_payloads(EpisodesLabelled):
            if payload.split:
                unsettled = (each for each in payload.episode_ids if self._splits.get(each, "train") == "train")
                self._splits |= dict.fromkeys(unsettled, payload.split)

    def spoiled(self) -> dict[str, str]:
        """Episodes that later events took out of use, with the reason. As far as the lake has read the log."""
        if (end := self.lake.table("events").mark(POSITION)) > self._position:
            types = [EpisodesWithdrawn.type, EpisodesRescored.type]
            for _, payload in self.lake.trusted(types, range(self._position, end)):
                if isinstance(payload, EpisodesWithdrawn):
                    self._spoiled |= dict.fromkeys(payload.episode_ids, "withdrawn")
                elif isinstance(payload, EpisodesRescored):
                    # The reward and the baseline that an update recorded for them are the old ones.
                    self._spoiled = {each.episode_id: "rescored" for each in payload.scores} | self._spoiled
            self._position = end
        return self._spoiled

    def read(self, episodes: Sequence[EpisodeRef], left_out: Counter[str]) -> dict[str, EpisodeRecord]:
        """The episodes that may be used, in the order given. The others are counted in `left_out`."""
        records = {each.episode_id: known for each in episodes if (known := self._short_ones.get(each.hash))}
        if unread := {each.episode_id for each in episodes} - records.keys():
            records |= self.lake.records(unread, {each.episode_id: each.hash for each in episodes})
        admitted, spoiled = {}, self.spoiled()
        for each in episodes:
            record = records.get(each.episode_id)
            if record is None or record.last.hash != each.hash:
                left_out["unverified"] += 1
            elif reason := spoiled.get(each.episode_id) or self._refusal(record):
                left_out[reason] += 1
            else:
                admitted[each.episode_id] = record
                if _is_short(record):
                    self._short_ones.add(each.hash, record)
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


def _is_short(record: EpisodeRecord) -> bool:
    """Each turn's prompt counts, and an observation that was cut may be of any length."""
    turns = record.turns
    tokens = sum(len(t.action.tokens.prompt_ids + t.action.tokens.completion_ids) for t in turns if t.action.tokens)
    return 0 < tokens <= _SHORT_TOKENS and not any(each.shown_chars for turn in turns for each in turn.observations)
