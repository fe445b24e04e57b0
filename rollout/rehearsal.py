"""Episodes that check an environment, and so stay out of the log. No model plays them, and the gate still decides."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

from tracelake.lakehouse.lake import Lake
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.episode import Episode
from tracelake.rollout.incidents import refuse_if_open
from tracelake.rollout.scheduler import Agent, EpisodeScheduler
from tracelake.stream.episode_events import ActionProposed, EpisodeEnded, ObservationReturned, Payload
from tracelake.stream.episode_record import EpisodeRecord, Turn
from tracelake.stream.event import Event
from tracelake.stream.journal import Journal, Stream

Kind = TypeVar("Kind", bound=Payload)
Rehearsed = TypeVar("Rehearsed", bound="Rehearsal")

_AT_ONCE = 16
_NO_EVENT = Event.model_construct(hash="0" * 64)


class _Notes(Stream):
    def __init__(self, journal: Journal, stream_id: str, episode: Episode) -> None:
        super().__init__(journal, stream_id, None, episode.versions)
        self.payloads: list[Payload] = []

    def add(self, payload: Payload, *, sign: bool = False) -> Event:
        self.payloads.append(payload)
        return _NO_EVENT


class Rehearsal(Episode):
    final_state: bytes | None = None
    _stream: _Notes

    def noted(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self._stream.payloads if isinstance(each, kind)]

    @property
    def ending(self) -> EpisodeEnded:
        return self.noted(EpisodeEnded)[0]

    def as_recording(self) -> EpisodeRecord:
        """What was said and done. It has no events, and so no hashes."""
        turns: list[Turn] = []
        for payload in self._stream.payloads:
            if isinstance(payload, ActionProposed):
                turns.append(Turn(payload))
            elif isinstance(payload, ObservationReturned):
                turns[-1].observations.append(payload)
        return EpisodeRecord(self.id, _NO_EVENT, _NO_EVENT, self.started, turns, None, self.ending)

    def _open_stream(self) -> Stream:
        """An incident names it by its assignment."""
        return _Notes(self._context.journal, self.assignment.assignment_id, self)

    def _store(self, final_state: bytes) -> str:
        self.final_state = final_state
        return hashlib.sha256(final_state).hexdigest()


def rehearse(lake: Lake, context: EpisodeContext, agent: Agent, episodes: Iterator[Rehearsed]) -> Iterator[Rehearsed]:
    """Each once it has ended. They are taken a few at a time, since an episode's time runs from when it is made."""
    worker = EpisodeScheduler(context, {})
    while wave := list(islice(episodes, _AT_ONCE)):
        worker.play_out(agent, wave)
        if worker.breaches:
            refuse_if_open(lake, [each.environment.name for each in wave])
        yield from wave
