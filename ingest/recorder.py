"""Recording one's own agent. By default a call returns only once its events are durable."""

import asyncio
import atexit
import logging
import os
import reprlib
import secrets
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack

from pydantic import BaseModel

from tracelake.core.display import counted
from tracelake.core.errors import LogUnavailable, TracelakeError
from tracelake.core.leases import FileLocks
from tracelake.core.types import Split, as_text
from tracelake.ingest.dialects.conversation import Said, read_conversation
from tracelake.ingest.dialects.envelopes import messages_in
from tracelake.ingest.dialects.parts import call_of
from tracelake.ingest.formats.shapes import an_object, label
from tracelake.ingest.messages import scored, spelled, tool_specs
from tracelake.ingest.transcript import Call, Transcript
from tracelake.stream.home import Home
from tracelake.stream.log.commits import SharedCommits

Durable = TypeVar("Durable")
Ending = Literal["completed", "truncated", "failed"]
_Change = Callable[[Transcript], None]


class TurnFacts(TypedDict, total=False):
    model: str
    seconds: float
    cached_tokens: int
    reasoning_tokens: int
    cost: float
    imitate: bool


class Recorder:
    """One serves any number of threads and tasks, which share its commits. Each process needs its own."""

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        dataset: str | None = None,
        split: Split | None = None,
        buffer: int = 0,
        timeout: float = 60,
    ) -> None:
        """With a `buffer`, a call waits only when more events than that are unconfirmed, or when it ends an episode.

        While the log is away, a call waits for about `timeout` seconds, and then raises LogUnavailable.
        """
        self.home = Home(Path(home or os.environ.get("TRACELAKE_HOME") or ".tracelake"))
        self.home.require_role("worker", "recording")
        if kafka := os.environ.get("TRACELAKE_KAFKA"):
            from tracelake.ingest.lakes import open_lake
            from tracelake.lakehouse.upkeep.relocation import move_log

            move_log(open_lake(self.home), kafka, logging.getLogger("tracelake").warning)
        name = f"rec-{secrets.token_hex(8)}"
        self._labels, self._process = {"dataset": dataset, "split": split, "recorder": name}, os.getpid()
        self._buffer = buffer
        self._open: set[_EpisodeWriter] = set()
        self._commits = SharedCommits(self.home.log, timeout)
        # This makes Kafka's producer now, whose own exit handler then runs after ours.
        self.home.log.append([])
        # By a lock that is left behind and not held, readers know that this process was killed.
        self._alive = ExitStack()
        if not self.home.is_read_only:
            self._alive.enter_context(FileLocks(self.home.path).holding(lock := self.home.recorder_lock(name)))
            self._alive.callback((self.home.path / lock).unlink, missing_ok=True)
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def episode(
        self,
        prompt: str | Sequence[Mapping[str, Any]] = (),
        *,
        task_id: str | None = None,
        environment: str | None = None,
        model: str | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        tags: Sequence[str] = (),
        metadata: Mapping[str, Any] | None = None,
        user: str | None = None,
        session: str | None = None,
    ) -> "EpisodeScope":
        """For `with` or `async with`. `prompt` is the user's text or the first messages, and `tools` are OpenAI's."""
        clean, transcript = self._clean, Transcript()
        for said in _conversation(
            [{"role": "user", "content": clean(prompt)}] if isinstance(prompt, str) else clean(prompt)
        ):
            transcript.add(said)
        named = {"task_id": label(task_id), "environment": environment, "model": model, "tags": tags}
        named = clean(named | {"user": label(user), "session": label(session)})
        more = {"tools": tool_specs(clean(tools)), "metadata": spelled(clean(metadata)) or None}
        transcript.start = {"source": "recorder"} | self._labels | named | more
        return EpisodeScope(_EpisodeWriter(self, transcript))

    def close(self) -> None:
        """End the episodes that are still open, as truncated. It also runs at exit."""
        if os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        for writer in list(self._open):
            writer.write(None, {"status": "truncated", "stop_reason": "recorder_closed"})
        self._commits.close()
        self._alive.close()
        self.home.close()
        if unsent := self._commits.unconfirmed:
            raise LogUnavailable(
                f"{counted(unsent, 'event was', 'events were')} not recorded, because the log did not confirm them"
            )

    def _must_wait(self, change: _Change | None, ending: dict[str, Any] | None) -> bool:
        return not self._buffer or change is None or ending is not None or self._commits.unconfirmed > self._buffer

    def _clean(self, value: object) -> Any:
        try:
            return self.home.masker.mask_values(_plain(value))
        except (RecursionError, ValueError):
            # It holds itself, or is nested too deeply.
            return self.home.masker.mask(reprlib.repr(value))


def _conversation(given: object) -> list[Said]:
    listed: Sequence[object] = given if isinstance(given, list) else messages_in(given) or [given]
    return read_conversation(an_object(each, "a message") for each in listed)


def _nothing(_: Transcript) -> None:
    pass


def _plain(value: object) -> object:
    """Recording must not fail on whatever a tool happens to return."""
    match value:
        case str() | int() | float() | None:
            return value
        case bytes():
            return as_text(value)
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple() | set() | frozenset() | deque():
            return [*map(_plain, value)]
        case Enum():
            return _plain(value.value)
        case BaseModel():
            return _plain_fields(value, dict(value))
    if is_dataclass(value) and not isinstance(value, type):
        return _plain_fields(value, {each.name: getattr(value, each.name, None) for each in fields(value)})
    # Anything else might be used up by reading it, as a generator or a file would.
    return str(value)


def _plain_fields(holder: object, values: dict[str, object]) -> object:
    """Pydantic's `exclude` is how its users keep a field out of their logs."""
    excluded = {name for name, each in getattr(holder, "__pydantic_fields__", {}).items() if each.exclude}
    return _plain({name: each for name, each in values.items() if name not in excluded})


class _EpisodeWriter:
    """One episode's stream."""

    def __init__(self, recorder: Recorder, transcript: Transcript) -> None:
        self.clean, self.recorder, self._transcript = recorder._clean, recorder, transcript
        self._journal = recorder.home.journal()
        self._stream = self._journal.new_stream("ep", None)
        self.id, self._lock, self._has_ended = self._stream.id, threading.Lock(), False
        transcript.middle.appendleft(transcript.started())
        transcript.is_open = True

    def write(self, change: _Change | None, ending: dict[str, Any] | None = None) -> Future[None]:
        recorder, transcript = self.recorder, self._transcript
        if os.getpid() != recorder._process:
            raise TracelakeError("a Recorder does not survive a fork; make one in each process")
        with self._lock:
            if change and self._has_ended:
                raise TracelakeError(f"episode {self.id} has ended")
            recorder._open.add(self)
            if change:
                change(transcript)
            if ending and not self._has_ended:
                transcript.end = ending | {"unread": transcript.unread}
                transcript.middle += transcript.ending()
                self._has_ended = True
            while transcript.middle:
                self._stream.add(transcript.middle[0])
                transcript.middle.popleft()
            if self._has_ended:
                recorder._open.discard(self)
            return recorder._commits.submit(self._journal.hand_over())

    def ending_for(self, error: BaseException | None) -> dict[str, Any]:
        if isinstance(error, Exception):
            return {"status": "failed", "stop_reason": "error", "error": self.clean(f"{type(error).__name__}: {error}")}
        return {"status": "truncated", "stop_reason": "interrupted"} if error else {"status": "completed"}


class _Episode(ABC, Generic[Durable]):
    def __init__(self, writer: _EpisodeWriter) -> None:
        self._writer, self.id = writer, writer.id

    def add(self, message: object) -> Durable:
        """A message in any dialect, a list of them, or a model's whole response: as dicts, or an SDK's objects."""
        conversation = _conversation(self._writer.clean(message))

        def change(transcript: Transcript) -> None:
            for said in conversation:
                transcript.add(said)

        return self._record(change)

    def turn(
        self,
        text: str = "",
        calls: Sequence[tuple[Any, ...] | Mapping[str, Any]] = (),
        *,
        reasoning: str | None = None,
        prompt_tokens: int | None = None,
        completion_tokens: int | None = None,
        **facts: Unpack[TurnFacts],
    ) -> Durable:
        """What the agent said, and the calls that it asks for. Record it before they run."""
        clean = self._writer.clean
        made = [
            Call(*map(clean, each)) if isinstance(each, tuple | list) else call_of(an_object(clean(each), "a call"))
            for each in calls
        ]
        if unknown := facts.keys() - TurnFacts.__optional_keys__:
            raise TypeError(f"turn() takes no argument {min(unknown)}")
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens} | (
            clean(facts) if facts else {}
        )
        return self._record(lambda transcript: transcript.turn(clean(text or ""), made, clean(reasoning), **counts))

    def result(
        self, output: object, call_id: str | None = None, *, is_error: bool = False, seconds: float | None = None
    ) -> Durable:
        """With no id, it answers the last turn's first call that has no result yet."""
        text = spelled(self._writer.clean(output))
        return self._record(lambda transcript: transcript.result(text, call_id, is_error=is_error, seconds=seconds))

    def step(self, tool: str, arguments: object, output: object, *, text: str = "", is_error: bool = False) -> Durable:
        """A turn with one call, and its result, in one commit."""
        clean = self._writer.clean
        said, call, result = clean(text or ""), Call(clean(tool), clean(arguments)), spelled(clean(output))

        def change(transcript: Transcript) -> None:
            transcript.turn(said, [call])
            transcript.result(result, is_error=is_error)

        return self._record(change)

    def end(self, reward: float | None = None, *, success: bool | None = None, status: Ending = "completed") -> Durable:
        """Leaving the block ends the episode too, with no score."""
        scores = scored(None if reward is None else float(reward)) | ({} if success is None else {"success": success})
        return self._record(_nothing, scores | {"status": status})

    def flush(self) -> Durable:
        """With a buffer, wait until all that was recorded so far is durable."""
        return self._record(None)

    @abstractmethod
    def _record(self, change: _Change | None, ending: dict[str, Any] | None = None) -> Durable: ...


class Episode(_Episode[None]):
    def _record(self, change: _Change | None, ending: dict[str, Any] | None = None) -> None:
        outcome = self._writer.write(change, ending)
        if self._writer.recorder._must_wait(change, ending):
            outcome.result()


class AsyncEpisode(_Episode[Awaitable[None]]):
    """Await each call."""

    async def _record(self, change: _Change | None, ending: dict[str, Any] | None = None) -> None:
        recorder, outcome = self._writer.recorder, self._writer.write(change, ending)
        await (recorder._commits.on_this_loop(outcome) if recorder._must_wait(change, ending) else asyncio.sleep(0))


class EpisodeScope:
    def __init__(self, writer: _EpisodeWriter) -> None:
        self._writer = writer

    def __enter__(self) -> Episode:
        (episode := Episode(self._writer))._record(_nothing)
        return episode

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        Episode(self._writer)._record(None, self._writer.ending_for(error))

    async def __aenter__(self) -> AsyncEpisode:
        await (episode := AsyncEpisode(self._writer))._record(_nothing)
        return episode

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await AsyncEpisode(self._writer)._record(None, self._writer.ending_for(error))
