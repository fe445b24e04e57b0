"""A whole episode, put together from its chain of events."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from tracelake.stream.blobs import Blobs
from tracelake.stream.episode_events import (
    ActionProposed,
    EpisodeEnded,
    EpisodeStarted,
    GateDecided,
    ObservationReturned,
    VerifierReported,
)
from tracelake.stream.errors import MalformedEvent
from tracelake.stream.event import Event
from tracelake.stream.payloads import read_payload


@dataclass(frozen=True)
class Turn:
    action: ActionProposed
    rulings: list[GateDecided] = field(default_factory=list)
    observations: list[ObservationReturned] = field(default_factory=list)
    decided_at: list[datetime] = field(default_factory=list)
    """One for each ruling."""


@dataclass
class Segment:
    """Tokens that the model saw as one sequence. `action_mask` marks those that it chose."""

    token_ids: list[int] = field(default_factory=list)
    action_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    policy_versions: list[str | None] = field(default_factory=list)
    """Like `logprobs`, one for each action token."""

    def extend(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> None:
        self.token_ids += [*prompt_ids, *completion_ids]
        self.action_mask += [False] * len(prompt_ids) + [True] * len(completion_ids)


@dataclass(frozen=True)
class Recording:
    first: Event
    last: Event
    started: EpisodeStarted
    turns: list[Turn]
    verdict: VerifierReported | None
    ended: EpisodeEnded

    @classmethod
    def of(cls, chain: Sequence[Event], blobs: Blobs) -> Self:
        started, ended = read_payload(chain[0], blobs), read_payload(chain[-1], blobs)
        if not isinstance(started, EpisodeStarted) or not isinstance(ended, EpisodeEnded):
            raise MalformedEvent("the episode does not begin with episode.started")
        turns: list[Turn] = []
        verdict = None
        # Whoever closed an abandoned episode did not see its middle happen, and so cannot vouch for it.
        for event in chain[1:-1] if ended.status != "abandoned" else ():
            match read_payload(event, blobs):
                case ActionProposed() as action:
                    turns.append(Turn(action))
                case GateDecided() as ruling if turns:
                    turns[-1].rulings.append(ruling)
                    turns[-1].decided_at.append(event.time)
                case ObservationReturned() as observation if turns:
                    turns[-1].observations.append(observation)
                case VerifierReported() as reported:
                    verdict = reported
                case _:
                    raise MalformedEvent(f"{event.type} is out of place at seq {event.seq}")
        return cls(chain[0], chain[-1], started, turns, verdict, ended)

    @property
    def id(self) -> str:
        return self.first.stream_id

    @property
    def temperature(self) -> float | None:
        return next((turn.action.tokens.temperature for turn in self.turns if turn.action.tokens), None)

    def segments(self) -> list[Segment]:
        """The sampled tokens as they were stored. Empty unless a model played the episode."""
        segments: list[Segment] = []
        for turn in self.turns:
            if tokens := turn.action.tokens:
                if tokens.new_segment or not segments:
                    segments.append(Segment())
                segments[-1].extend(tokens.prompt_ids, tokens.completion_ids)
                segments[-1].logprobs += tokens.logprobs
                version = tokens.policy_version or self.first.versions.policy
                segments[-1].policy_versions += [version] * len(tokens.logprobs)
        return segments
