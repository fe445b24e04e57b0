"""Which recorded episodes may be trained on. It goes by the signed events, never by a derived table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tracelake.core.types import Split
from tracelake.ingest.otel.readings import keep_readings
from tracelake.lakehouse.lake import Lake
from tracelake.replay.corrections.standing import Standing
from tracelake.rollout.task_scopes import has_its_scope
from tracelake.stream.control_events import EpisodeRef, EpisodesLabelled
from tracelake.stream.episode_events import READER, TRACE_PREFIX, Revisions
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

    def read(
        self, episodes: Sequence[EpisodeRef], left_out: Counter[str], *, chosen_before: bool = False
    ) -> dict[str, EpisodeRecord]:
        """The episodes that may be used, in the order given. The others are counted in `left_out`.

        A run that resumes gets those `chosen_before` as they were read then, although the readers may have improved.
        """
        hashes, admitted, newly_read = {each.episode_id: each.hash for each in episodes}, {}, []
        records = self.lake.records(hashes, hashes)
        today = {} if chosen_before or self._held_out is None else self._read_again(records, hashes)
        self.standing.update()
        for each in episodes:
            record = records.get(name := each.episode_id)
            if record is None or record.last.hash != each.hash:
                left_out["unverified"] += 1
            elif reason := self.standing.bar(name) or self._refusal(today.get(name, record)):
                left_out[reason] += 1
            else:
                admitted[name] = record
                # An import's own events serve as its reading, unless they teach something else.
                if name in today and (name.startswith(TRACE_PREFIX) or _taught(today[name]) != _taught(record)):
                    newly_read.append(today[name])
        return admitted | {each.id: each for each in keep_readings(self.lake.home, newly_read)}

    def _read_again(self, records: Mapping[str, EpisodeRecord], hashes: Mapping[str, str]) -> dict[str, EpisodeRecord]:
        """One whose hash is that of a kept reading is not among them."""
        older = [
            name
            for name, each in records.items()
            if each.started.source in ("import", "otlp") and each.started.reader != READER
        ]
        found = self.lake.records(older, hashes, read_again=True) if older else {}
        return {name: each for name, each in found.items() if each.last.hash == hashes[name]}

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
                "not_understood": bool(started.unread),
                "nothing_to_imitate": not any(turn.action.imitate for turn in record.turns),
            }
        else:
            refusals |= {
                "unsigned_scope": not has_its_scope(record.first, started, self.lake.home.trust),
                "no_reward": ended.reward is None,
                "no_actions": not record.turns,
                "other_revision": started.revisions != self.revisions.get(started.environment or ""),
                "other_reward": started.reward_weights != vars(self.weights),
                "other_tokenizer": self.tokenizer_hash not in (None, started.tokenizer_hash),
                "failed_demonstration": self.tokenizer_hash is None and not ended.success,
            }
        return next((reason for reason, applies in refusals.items() if applies), None)


def _taught(record: EpisodeRecord) -> object:
    fields = {"text", "reasoning", "calls", "imitate"}
    turns = [(each.action.model_dump(include=fields), record.replies(each)) for each in record.turns]
    return record.started.messages, record.started.tools, turns
