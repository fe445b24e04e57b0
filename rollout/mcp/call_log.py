"""The record of a gate that runs for days. Its calls are cut into episodes, so that they reach the tables."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tracelake.core.masking import Masker
from tracelake.core.types import fingerprint
from tracelake.rollout.episode import MAX_OBSERVATION_CHARS
from tracelake.sandbox.gate import Ruling
from tracelake.sandbox.scope import SignedScope
from tracelake.stream.episode_events import (
    ActionProposed,
    EpisodeEnded,
    EpisodeStarted,
    GateDecided,
    ObservationReturned,
    ToolCall,
    ToolSpec,
)
from tracelake.stream.event import Versions
from tracelake.stream.home import Home
from tracelake.stream.journal import Stream
from tracelake.stream.log.commits import SharedCommits

SOURCE = "gate"
_MAX_CALLS, _MAX_SECONDS, _IDLE_SECONDS = 1000, 300, 10
_LOG_PATIENCE_SECONDS = 5


class GateEpisode:
    def __init__(self, stream: Stream, masker: Masker, scope: SignedScope | None) -> None:
        self.stream, self.scope, self._masker = stream, scope, masker
        self.steps = self.under_way = 0
        self.began = self.used_at = asyncio.get_running_loop().time()
        self.authorized = True

    def decided(self, call: ToolCall, ruling: Ruling) -> int:
        """The decision is signed, so that it counts even if the gate is killed before the episode ends."""
        self.steps, mask = self.steps + 1, self._masker.mask
        self.authorized &= ruling.decision != "deny"
        masked = ToolCall(tool=mask(call.tool), arguments=self._masker.mask_json(call.arguments))
        self.stream.add(ActionProposed(calls=(masked,)))
        self.stream.add(GateDecided(step=self.steps, decision=ruling.decision, reason=mask(ruling.reason)), sign=True)
        return self.steps

    def observed(self, step: int, text: str, is_error: bool) -> None:
        text = self._masker.mask_json(text)[:MAX_OBSERVATION_CHARS]
        self.stream.add(ObservationReturned(step=step, text=text, is_error=is_error))


class CallLog:
    """For one event loop."""

    def __init__(self, home: Home, tools: Sequence[ToolSpec]) -> None:
        home.require_role("worker", "recording calls")
        self._journal, self._masker, self._tools = home.journal(), home.masker, tuple(tools)
        self._commits = SharedCommits(home.log, _LOG_PATIENCE_SECONDS)
        self._open: list[GateEpisode] = []

    @contextmanager
    def episode(self, scope: SignedScope | None) -> Iterator[GateEpisode]:
        """Around one call. What is recorded in it becomes durable soon after."""
        now, episode = asyncio.get_running_loop().time(), self._open[-1] if self._open else None
        if not episode or episode.scope != scope or episode.steps >= _MAX_CALLS or now > episode.began + _MAX_SECONDS:
            self._open.append(episode := self._begin(scope))
        episode.under_way += 1
        try:
            yield episode
        finally:
            episode.under_way, episode.used_at = episode.under_way - 1, asyncio.get_running_loop().time()
            self._commits.submit(self._journal.hand_over())

    async def commit(self) -> None:
        """Raises if the log is away. The events then go with a later write."""
        await self._commits.on_this_loop(self._commits.submit(self._journal.hand_over()))

    async def end_idle_episodes(self) -> None:
        while True:
            await asyncio.sleep(1)
            idle_since = asyncio.get_running_loop().time() - _IDLE_SECONDS
            self._end([each for each in self._open if not each.under_way and each.used_at < idle_since])

    def close(self) -> int:
        """Returns how many events the log has not confirmed."""
        self._end(list(self._open))
        self._commits.close()
        return self._commits.unconfirmed

    def _begin(self, scope: SignedScope | None) -> GateEpisode:
        versions = Versions(tools=fingerprint(self._tools), scope=scope.scope.version if scope else None)
        stream = self._journal.new_stream("ep", None, versions)
        spelled = scope.model_dump(mode="json") if scope else None
        stream.add(EpisodeStarted(source=SOURCE, environment=SOURCE, tools=self._tools, scope=spelled))
        return GateEpisode(stream, self._masker, scope)

    def _end(self, episodes: list[GateEpisode]) -> None:
        for each in episodes:
            self._open.remove(each)
            each.stream.add(EpisodeEnded(status="completed", stop_reason="ended", authorized=each.authorized))
        if episodes or self._commits.unconfirmed:
            self._commits.submit(self._journal.hand_over())
