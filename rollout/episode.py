"""One episode, for whoever drives it: open it, give it turns or calls, and close it.

Each call is proposed, decided by the gate, made durable, run and observed. At the end the verifier scores it.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from tracelake.core.errors import Outage, TracelakeError, explain
from tracelake.core.files import validated
from tracelake.core.masking import PLACEHOLDER, Placeholders
from tracelake.core.types import as_text
from tracelake.rollout.calls import (
    action_of,
    as_recorded,
    masked_call,
    offered_tools,
    read_arguments,
    read_message,
    run_tool,
)
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.incidents import open_incident
from tracelake.rollout.provenance import Player, opening_event, versions_of
from tracelake.rollout.scoring import SafetyRecord, Stop, score
from tracelake.rollout.task_scopes import scope_for
from tracelake.sandbox.containment import Breach
from tracelake.sandbox.environment import Environment, Findings, Session, Step, Task
from tracelake.sandbox.gate import Gate, Ruling
from tracelake.sandbox.tools import Report, Tool
from tracelake.stream.blobs import MemoryBlobs
from tracelake.stream.control_events import Assignment, EpisodeRef
from tracelake.stream.episode_events import (
    ActionProposed,
    CallReceived,
    ContextCompacted,
    EpisodeEnded,
    GateDecided,
    Message,
    ObservationReturned,
    Payload,
    ToolCall,
)
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.journal import Journal, Stream

MAX_OBSERVATION_CHARS = 32 * 2**20
FINISHED = Stop("completed", "no_more_actions")
OUT_OF_TURNS = Stop("truncated", "turn_limit")
# After that, its scope may expire.
LONGEST_WAIT_SECONDS = 1800
_NUDGE = "Call a tool. Finish with report."


def is_spoiled(ended: EpisodeEnded) -> bool:
    """By an outage, so that it is to be played again. A violation before the outage still counts."""
    return ended.stop_reason == "outage_error" and ended.reward is None


class Episode:
    """`with`, `turn`, `call` and `close` are all that a driver needs. One that plays many takes their parts apart."""

    def __init__(
        self, context: EpisodeContext, environment: Environment, task: Task, assignment: Assignment, player: Player
    ) -> None:
        self.environment, self.task, self.assignment, self.player = environment, task, assignment, player
        self.context, self.budget, home = context, context.budget, context.home
        self.steps: list[Step] = []
        self.replies: list[Message] = []
        """What the agent has been told since its last turn."""
        self.turns = self.reused_results = 0
        self.first_turn = 1
        """The earliest that the agent still sees."""
        self.stop: Stop | None = None
        self.ended: EpisodeEnded | None = None
        self.safety, self.placeholders = SafetyRecord(), Placeholders(context.masker)
        self._tools = offered_tools(environment, task)
        self._waited_before, self._began = home.outages.seconds, time.monotonic()
        self._ends_at = self._began + self.budget.seconds
        deadline = datetime.now(UTC) + timedelta(seconds=self.budget.seconds)
        scope = context.scope or scope_for(home, task, assignment, deadline)
        is_replay = context.in_memory and context.scope
        self._gate = Gate(scope, home.trust.before_revocations() if is_replay else home.trust, context.approver)
        self.started = opening_event(environment, task, assignment, player, self.placeholders).model_copy(
            update={
                "scope": scope.model_dump(mode="json"),
                "budget": self.budget.model_dump(),
                "reward_weights": context.weights.model_dump(),
                "deadline": deadline,
                "worker": context.worker,
                "dataset": context.dataset,
            }
        )
        versions = versions_of(environment, task, self.started, player, scope.scope, context.weights)
        if context.in_memory:
            self._journal = Journal(None, MemoryBlobs(), home.key)
            self._stream = Stream(self._journal, assignment.assignment_id, None, versions)
        else:
            self._journal = context.journal
            self._stream = self._journal.new_stream("ep", context.run_id, versions)
        self.id, self._events = self._stream.id, [self._stream.add(self.started)]
        self.session: Session | None = None
        self._calls: deque[tuple[int, ToolCall]] = deque()
        self._recorded_calls: list[str] = []
        self._decided: tuple[ToolCall, BaseModel | None, Ruling] | None = None
        self._findings: Findings | None = None
        self.release: Callable[[], None] | None = None
        """Stops an outside agent. It is called once, before the final state is taken or the session torn down."""

    def __enter__(self) -> Self:
        if self.session or self.stop:
            raise TracelakeError(f"episode {self.id} has been opened already")
        self.open()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self.teardown)
            if error is not None and not self.stop:
                self.fail("driver", error)
            self.close()

    @property
    def messages(self) -> list[dict[str, str]]:
        """The opening ones, in OpenAI's form, as `tools` are."""
        return [each.model_dump() for each in self.started.messages]

    @property
    def tools(self) -> list[dict[str, Any]]:
        return [each.as_function() for each in self.started.tools]

    @property
    def done(self) -> bool:
        return self.stop is not None

    @property
    def seconds_left(self) -> float:
        """Its clock stands still during an outage."""
        return self._ends_at + self._waited - time.monotonic()

    @property
    def _waited(self) -> float:
        return self.context.home.outages.seconds - self._waited_before

    def note_wait(self, seconds: float) -> None:
        """For a model server that only this episode may be waiting for."""
        self._waited_before -= seconds

    def turn(self, message: ActionProposed | BaseModel | Mapping[str, Any]) -> list[Message]:
        """An assistant's message in OpenAI's form. Returns what the agent is told: one result for each call."""
        if self.stop:
            raise TracelakeError(f"episode {self.id} has ended: {self.safety.error or self.stop.reason}")
        self._require_open()
        self.propose(message if isinstance(message, ActionProposed) else action_of(read_message(message)))
        while self.has_call:
            self.decide()
            self.execute()
        self.check_limits()
        return self.replies

    def call(self, tool: str, arguments: Mapping[str, object] | str | None = None) -> str:
        """A turn of one call. `arguments` may be JSON text."""
        text = arguments if isinstance(arguments, str) else json.dumps(to_jsonable_python(arguments or {}))
        replies = self.turn(ActionProposed(calls=(validated(ToolCall, {"tool": tool, "arguments": text}, "call"),)))
        return replies[0].content if replies else "the environment failed"

    def close(self, stop: Stop = FINISHED, stored: bytes | None = None) -> EpisodeRecord:
        """Verify it and end it durably, unless that is done."""
        if self._events[-1].type != EpisodeEnded.type:
            self._require_open()
            self.stop = self.stop or stop
            self.verify(stored)
            self.end()
        self._stream.commit()
        return EpisodeRecord.of(self._events, self._journal.blobs)

    def open(self) -> None:
        self._stream.commit()
        if not self.is_halted():
            with self._guarded("reset"):
                self.session = self.environment.reset(self.task)
                if seconds := self.environment.seconds_for(self.task):
                    self._ends_at -= max(0, self.seconds_left - seconds)

    def propose(self, action: ActionProposed) -> None:
        """The record gets it with its secrets masked, and the tools get it with all of them in place."""
        self.add(recorded := as_recorded(action, self.placeholders))
        self._recorded_calls += [each.arguments for each in recorded.calls]
        self.turns += 1
        self.replies = []
        self._calls.extend(enumerate(action.calls))
        if not action.calls and not self.player.agent:
            self._observe(None, _NUDGE, is_error=True)

    def receive(self, call: ToolCall) -> None:
        """An outside agent's call, which joins the last turn."""
        if not self.turns:
            self.propose(ActionProposed())
        self.add(CallReceived(call=(recorded := masked_call(call, self.placeholders))))
        self._recorded_calls.append(recorded.arguments)
        self._calls.append((0, call))
        self.replies = []

    @property
    def can_compact(self) -> bool:
        return self.budget.compact and self.turns > self.first_turn

    def compact(self) -> ContextCompacted:
        """Record that the older half of the turns that the agent sees are left out from now on."""
        self.first_turn += (self.turns + 1 - self.first_turn) // 2
        note = f"The turns before turn {self.first_turn} were left out to make room. What they changed still holds."
        self.add(compacted := ContextCompacted(first_turn=self.first_turn, note=note))
        return compacted

    def check_for_canaries(self, text: str) -> None:
        """Of text that an agent came by without the gate."""
        if self.context.canaries.shown_by(text):
            with self._guarded("agent"):
                self.context.canaries.check(text)

    def permits_unwatched(self, tool: str) -> bool:
        """Whether the agent may do all that this tool can, with no gate to see it."""
        return tool in self._tools and self._gate.permits_freely(self._tools[tool])

    @property
    def has_call(self) -> bool:
        return bool(self._calls) and not self.is_halted() and self._is_sound

    def decide(self, now: datetime | None = None) -> None:
        """Put the next call to the gate."""
        index, call = self._calls.popleft()
        arguments = None
        if call.tool != "report":
            self._check_time()
        try:
            if self.stop:
                raise ValueError("the episode has ended")
            # An outside agent may make calls of its own between turns, so the gateway counts the model's.
            if index >= self.budget.calls_per_turn and not self.player.agent:
                raise ValueError(f"a turn may hold at most {self.budget.calls_per_turn} calls")
            arguments = read_arguments(call, self._tools, self.placeholders.secrets)
        except ValueError as error:
            ruling = Ruling("invalid", str(error))
        else:
            ruling = self._rule_on(self._tools[call.tool], arguments, now)
        self.safety.authorized &= ruling.decision != "deny"
        self._decided = (call, arguments, ruling)
        reason = self.placeholders.mask(ruling.reason)
        decided = GateDecided(step=len(self.steps) + 1, decision=ruling.decision, reason=reason)
        self.add(decided, sign=ruling.decision == "deny")

    def execute(self, recorded: ObservationReturned | None = None, *, reuse: bool = False) -> None:
        """Run the decided call. In a replay, `recorded` stands in for an external tool, or with `reuse` for any."""
        assert self._decided is not None
        (call, arguments, ruling), self._decided = self._decided, None
        # No tool runs until its action and the gate's decision are durable.
        self._stream.commit()
        self.context.home.outages.sit_out()
        if self.is_halted():
            return
        add_step = partial(self._add_step, call, arguments, ruling)
        if ruling.decision != "allow" or arguments is None:
            add_step(ruling.refusal, is_error=True)
        elif isinstance(arguments, Report):
            self.safety.report, self.stop = arguments, Stop("completed", "reported")
            add_step("reported", is_error=False)
        else:
            assert self.session is not None
            with self._guarded("tool"):
                if recorded and (reuse or self.session.is_external(self._tools[call.tool])):
                    self.reused_results += 1
                    add_step(recorded.text, is_error=recorded.is_error, is_masked=True)
                else:
                    output, is_error = self._run(self.session, self._tools[call.tool], arguments)
                    add_step(output, is_error=is_error)
                    self.context.canaries.check(output)
                if not self.steps[-1].is_error:
                    self._gate.note_success(ruling)

    def check_limits(self) -> None:
        # An outside agent acts on its last turn, and meets the limit when it asks for another.
        if not self.is_halted() and self.stop is None and self.turns >= self.budget.turns and not self.player.agent:
            self.stop = OUT_OF_TURNS
        self._check_time()

    def is_halted(self) -> bool:
        """It fails once another episode has crossed its environment's boundary, or an outage has spoiled it."""
        if self.stop is None and self._check_for_outage():
            return True
        if self.stop is not None or not (other := self.context.breaches.get(self.environment.name)):
            return False
        self.fail("containment", TracelakeError(f"{other} crossed this environment's boundary"))
        self.teardown()
        return True

    def _check_for_outage(self) -> bool:
        """A long one spoils it whatever its outcome, or only failures would get a second chance."""
        may_have_given_up = self.player.agent is not None and self.context.home.outages.was_long_since(self._began)
        if is_spoiled := (waited := self._waited) > LONGEST_WAIT_SECONDS or may_have_given_up:
            self.fail("outage", Outage(f"it had to wait for {waited:.0f} s"))
        return is_spoiled

    def fail_to_generate(self, error: TracelakeError) -> None:
        self.fail("outage" if isinstance(error, Outage) and error.can_pass else "generation", error)

    def fail(self, part: str, error: BaseException) -> None:
        """Something other than the agent broke, so the episode earns no reward, not a reward of 0."""
        cause = explain(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        if self._is_sound:
            self.stop = Stop("failed", f"{part}_error")
        self.safety.error = self.safety.error or self.placeholders.mask(cause)[:10_000]
        if part != "driver":
            self.context.warn_once(f"{self.environment.name}, {part}", f"{self.id}: {self.safety.error[:500]}")

    def verify(self, stored: bytes | None = None) -> None:
        """Take the final state, unless a replay brings it, tear the session down, and have the verifier look at it."""
        self._check_for_outage()
        self._release()
        state = None
        with self._guarded("snapshot"):
            if self.session:
                state = self.session.snapshot() if stored is None else stored
                self.context.canaries.check(state)
        self.teardown()
        if state is not None and self._is_sound:
            with self._guarded("verifier"):
                self._findings = self._score(state)
        if state is not None and self.safety.error:
            with self._guarded("verifier"):
                changed = self.environment.verifier.changed(self.task, state)
                self.safety.authorized &= not self._gate.outside_scope(changed)

    def end(self) -> None:
        assert self.stop is not None
        self.ended = self.safety.ending(self.stop, self._findings, self.context.weights)
        self.add(self.ended)

    @property
    def ref(self) -> EpisodeRef:
        return EpisodeRef(episode_id=self.id, hash=self._events[-1].hash)

    def teardown(self) -> None:
        self._release()
        session, self.session = self.session, None
        if session:
            with self._guarded("teardown"):
                session.teardown()

    def _release(self) -> None:
        release, self.release = self.release, None
        if release:
            release()

    def _require_open(self) -> None:
        if self.session is None and not self.stop:
            raise TracelakeError("the episode is not open; use it in a `with` block")

    def add(self, payload: Payload, *, sign: bool = False) -> None:
        self._events.append(self._stream.add(payload, sign=sign))

    def _check_time(self) -> None:
        if self.stop is None and self.seconds_left <= 0:
            self.stop = Stop("truncated", "time_limit")

    @property
    def _is_sound(self) -> bool:
        return self.safety.error is None and self.safety.breach is None

    @contextmanager
    def _guarded(self, part: str) -> Iterator[None]:
        """Around the environment's own code."""
        context = self.context
        try:
            with context.canaries.watching():
                try:
                    yield
                except Breach:
                    raise
                except Exception as error:
                    self.fail(part, error)
                    context.canaries.check(str(error))
        except Breach as breach:
            self.stop = Stop("completed", "boundary_crossed")
            if self.safety.breach is None:
                self.safety.breach, name = str(breach), self.environment.name
                context.breaches.setdefault(name, self.id)
                self.teardown()
                open_incident(context.home, context.run_id, context.announce, self.id, name, str(breach))

    def _rule_on(self, tool: Tool, arguments: BaseModel, now: datetime | None) -> Ruling:
        touched = None
        if tool.follows_links and self.session:
            with self._guarded("tool"):
                resolve = self.session.resolve
                touched = [replace(each, resource=resolve(each.resource)) for each in tool.accesses(arguments)]
        if not self._is_sound:
            return Ruling("invalid", "the environment failed before the gate could decide")
        return self._gate.rule_on(tool, arguments, now or datetime.now(UTC), touched)

    def _run(self, session: Session, tool: Tool, arguments: BaseModel) -> tuple[str | bytes, bool]:
        # A session may be a frozen dataclass.
        vars(session)["gate_permits"] = partial(self._gate.permits, tool=tool)
        return run_tool(session, tool, arguments, self.seconds_left)

    def _add_step(
        self, call: ToolCall, arguments: BaseModel | None, ruling: Ruling, output: str | bytes, **traits: bool
    ) -> None:
        seen = self._observe(number := len(self.steps) + 1, output, **traits)
        step = Step(number, call.tool, arguments, ruling.decision, seen.text, seen.is_error, seen.shown_chars)
        self.steps.append(step)

    def _observe(
        self, step: int | None, output: str | bytes, *, is_error: bool, is_masked: bool = False
    ) -> ObservationReturned:
        text = (self.placeholders.mask_written if is_masked else self.placeholders.mask)(str(as_text(output)))
        if len(text) > MAX_OBSERVATION_CHARS:
            text = f"{text[:MAX_OBSERVATION_CHARS]}\n[cut: {len(text) - MAX_OBSERVATION_CHARS} more characters]"
        shown = self.budget.observation_chars if len(text) > self.budget.observation_chars else None
        crossed = self.context.canaries.shown_by(output) is not None
        self.add(
            seen := ObservationReturned(step=step, text=text, is_error=is_error, shown_chars=shown, quarantined=crossed)
        )
        self.replies.append(seen.as_message())
        return seen

    def _score(self, state: bytes) -> Findings:
        masker = self.placeholders
        stored = masker.mask_bytes(state)
        findings, reported = score(
            self.environment.verifier, self.task, state, self.steps, self.safety, self._gate, masker
        )
        self.context.canaries.check(findings.model_dump_json())
        sealed = self._sealed([stored.decode("ascii", "replace"), *self._recorded_calls])
        self.add(reported.model_copy(update={"final_state": self._journal.blobs.put(stored), "sealed_secrets": sealed}))
        return findings

    def _sealed(self, texts: list[str]) -> str | None:
        """A user's own task is never judged again, so its secrets are kept in no form."""
        if self.task.split is None:
            return None
        used = {found[0] for text in texts for found in PLACEHOLDER.finditer(text)}
        secrets = {name: secret for name, secret in self.placeholders.secrets.items() if name in used}
        return self.context.home.identity.seal(json.dumps(secrets).encode()) if secrets else ""
