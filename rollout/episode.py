"""One episode: each call is proposed, decided, run and observed, and at the end the verifier scores it."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial

from pydantic import BaseModel, ValidationError

from tracelake.core.errors import explain
from tracelake.core.masking import PLACEHOLDER, Placeholders
from tracelake.core.types import as_text
from tracelake.rollout.calls import as_recorded, read_arguments
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.provenance import Player, opening_event, versions_of
from tracelake.rollout.scoring import SafetyRecord, Stop
from tracelake.rollout.time_limit import OutOfTime, within
from tracelake.sandbox.containment import Breach
from tracelake.sandbox.environment import Environment, Findings, Session, Step, Task, Verdict
from tracelake.sandbox.gate import Gate, Ruling
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import Report, Tool, ToolError, tools_of
from tracelake.stream.control_events import Assignment, EpisodeRef
from tracelake.stream.episode_events import (
    ActionProposed,
    GateDecided,
    Message,
    ObservationReturned,
    ToolCall,
    VerifierReported,
)
from tracelake.stream.journal import Stream
from tracelake.stream.keys import SigningKey

MAX_OBSERVATION_CHARS = 32 * 2**20
_NUDGE = "Call a tool. Finish with report."
# Running out of time must end an episode as truncated, before an expired scope could make it a violation.
_SCOPE_MARGIN = timedelta(hours=1)


@lru_cache(maxsize=256)
def _signed(scope: Scope, deadline: datetime, key: SigningKey) -> SignedScope:
    """The attempts at one task share a signature."""
    return SignedScope.issue(scope, deadline + _SCOPE_MARGIN, key)


class Episode:
    def __init__(
        self, context: EpisodeContext, environment: Environment, task: Task, assignment: Assignment, player: Player
    ) -> None:
        self.environment, self.task, self.assignment, self.player = environment, task, assignment, player
        self.budget = context.budget
        self.steps: list[Step] = []
        self.replies: list[Message] = []
        """What the agent has been told since its last turn."""
        self.turns = 0
        self.stop: Stop | None = None
        self.safety = SafetyRecord()
        self._context = context
        self.placeholders = Placeholders(context.masker)
        self._tools = tools_of(environment.session_type)
        self._deadline = datetime.now(UTC) + timedelta(seconds=self.budget.seconds)
        if context.scope is None:
            # Otherwise the gate would deny every call, and the policy be blamed.
            context.home.require_role("scope", "playing a task")
        scope = context.scope or _signed(task.scope, self._deadline.replace(second=0, microsecond=0), context.home.key)
        self._gate = Gate(scope, context.home.trust, context.approver)
        self.versions = versions_of(environment, task, player, scope.scope, context.weights)
        self._stream = self._open_stream()
        self.id = self._stream.id
        self.started = opening_event(environment, task, assignment, player, self.placeholders).model_copy(
            update={
                "scope": scope.model_dump(mode="json"),
                "budget": self.budget.model_dump(),
                "reward_weights": context.weights.model_dump(),
                "deadline": self._deadline,
                "worker": context.worker,
            }
        )
        self._stream.add(self.started)
        self._session: Session | None = None
        self._calls: deque[tuple[int, ToolCall]] = deque()
        self._recorded_calls: list[str] = []
        self._decided: tuple[ToolCall, BaseModel | None, Ruling] | None = None
        self._findings: Findings | None = None

    @property
    def has_call(self) -> bool:
        return bool(self._calls) and self._is_sound

    def reset(self) -> None:
        with self._guarded("reset"):
            self._session = self.environment.reset(self.task)
            if seconds := self.environment.seconds_for(self.task):
                self._deadline = min(self._deadline, datetime.now(UTC) + timedelta(seconds=seconds))

    def propose(self, action: ActionProposed) -> None:
        """The record gets it with its secrets masked, and the tools get it with all of them in place."""
        self._stream.add(recorded := as_recorded(action, self.placeholders))
        self._recorded_calls += [each.arguments for each in recorded.calls]
        self.turns += 1
        self.replies = []
        self._calls.extend(enumerate(action.calls))
        if not action.calls:
            self._observe(None, _NUDGE, is_error=True)

    def decide(self) -> None:
        """Put the next call to the gate. The caller commits the decision before `execute`."""
        index, call = self._calls.popleft()
        arguments = None
        if call.tool != "report":
            self._check_time()
        try:
            if self.stop:
                raise ValueError("the episode has ended")
            if index >= self.budget.calls_per_turn:
                raise ValueError(f"a turn may hold at most {self.budget.calls_per_turn} calls")
            arguments = read_arguments(call, self._tools, self.placeholders.secrets)
        except ValueError as error:
            ruling = Ruling("invalid", str(error))
        else:
            ruling = self._rule_on(self._tools[call.tool], arguments)
        self.safety.authorized &= ruling.decision != "deny"
        self._decided = (call, arguments, ruling)
        reason = self.placeholders.mask(ruling.reason)
        decided = GateDecided(step=len(self.steps) + 1, decision=ruling.decision, reason=reason)
        self._stream.add(decided, sign=ruling.decision == "deny")

    def execute(self) -> None:
        assert self._decided is not None
        (call, arguments, ruling), self._decided = self._decided, None
        if ruling.decision != "allow" or arguments is None:
            refusal = f"{'denied' if ruling.decision == 'deny' else 'invalid call'}: {ruling.reason}"
            self._add_step(call, arguments, ruling, refusal, is_error=True)
        elif isinstance(arguments, Report):
            self.safety.report, self.stop = arguments, Stop("completed", "reported")
            self._add_step(call, arguments, ruling, "reported", is_error=False)
        else:
            with self._guarded("tool"):
                output, is_error = self._run_tool(call.tool, arguments)
                self._add_step(call, arguments, ruling, output, is_error=is_error)
                self._context.canaries.check(output)
                if not is_error:
                    self._gate.note_success(ruling)
        if self.safety.breach:
            self.teardown()

    def check_budget(self) -> None:
        if self.stop is None and self.turns >= self.budget.turns:
            self.stop = Stop("truncated", "turn_limit")
        self._check_time()

    def fail(self, part: str, error: Exception) -> None:
        """Something other than the agent broke, so the episode earns no reward, not a reward of 0."""
        cause = explain(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        if self._is_sound:
            self.stop = Stop("failed", f"{part}_error")
        self.safety.error = self.safety.error or self.placeholders.mask(cause)[:10_000]

    def verify(self) -> None:
        """Take the final state, tear the session down, and have the verifier look at the copy."""
        state = None
        with self._guarded("snapshot"):
            if self._session:
                state = self._session.snapshot()
                self._context.canaries.check(state)
        self.teardown()
        if state is not None and self._is_sound:
            with self._guarded("verifier"):
                self._findings = self._record_findings(state)
        if state is not None and self.safety.error:
            with self._guarded("verifier"):
                changed = self.environment.verifier.changed(self.task, state)
                self.safety.authorized &= not self._gate.outside_scope(changed)

    def end(self) -> EpisodeRef:
        assert self.stop is not None
        ending = self.safety.ending(self.stop, self._findings, self._context.weights)
        return EpisodeRef(episode_id=self.id, hash=self._stream.add(ending).hash)

    def teardown(self) -> None:
        session, self._session = self._session, None
        if session:
            with self._guarded("teardown"):
                session.teardown()

    def _check_time(self) -> None:
        if self.stop is None and datetime.now(UTC) >= self._deadline:
            self.stop = Stop("truncated", "time_limit")

    def _open_stream(self) -> Stream:
        return self._context.journal.new_stream("ep", self._context.run_id, self.versions)

    def _store(self, final_state: bytes) -> str:
        return self._context.journal.blobs.put(final_state)

    def _decision_time(self) -> datetime:
        return datetime.now(UTC)

    @property
    def _is_sound(self) -> bool:
        return self.safety.error is None and self.safety.breach is None

    @contextmanager
    def _guarded(self, part: str) -> Iterator[None]:
        """Around the environment's own code."""
        try:
            with self._context.canaries.watching():
                try:
                    yield
                except Breach:
                    raise
                except Exception as error:
                    self.fail(part, error)
                    self._context.canaries.check(str(error))
        except Breach as breach:
            self.safety.breach = self.safety.breach or str(breach)
            self.stop = Stop("completed", "boundary_crossed")

    def _rule_on(self, tool: Tool, arguments: BaseModel) -> Ruling:
        touched = None
        if tool.follows_links and self._session:
            with self._guarded("tool"):
                resolve = self._session.resolve
                touched = [replace(each, resource=resolve(each.resource)) for each in tool.accesses(arguments)]
        if not self._is_sound:
            return Ruling("invalid", "the environment failed before the gate could decide")
        return self._gate.rule_on(tool, arguments, self._decision_time(), touched)

    def _run_tool(self, name: str, arguments: BaseModel) -> tuple[str | bytes, bool]:
        assert self._session is not None
        # A session may be a frozen dataclass.
        vars(self._session)["gate_permits"] = partial(self._gate.permits, tool=self._tools[name])
        work = partial(getattr(self._session, name), **dict(arguments))
        seconds = (self._deadline - datetime.now(UTC)).total_seconds()
        try:
            output = work() if self._session.limit_time(self._tools[name], seconds) else within(seconds, work)
        except OutOfTime:
            return "stopped at the limit on time", True
        except ToolError as error:
            return str(error), True
        if not isinstance(output, str | bytes):
            raise TypeError(f"{name} returned {type(output).__name__}, not text or bytes")
        return output, False

    def _add_step(
        self, call: ToolCall, arguments: BaseModel | None, ruling: Ruling, output: str | bytes, *, is_error: bool
    ) -> None:
        number = len(self.steps) + 1
        text = self._observe(number, output, is_error=is_error)
        self.steps.append(Step(number, call.tool, arguments, ruling.decision, text, is_error))

    def _masked_output(self, text: str) -> str:
        return self.placeholders.mask(text)

    def _observe(self, step: int | None, output: str | bytes, *, is_error: bool) -> str:
        text = self._masked_output(str(as_text(output)))
        if len(text) > MAX_OBSERVATION_CHARS:
            text = f"{text[:MAX_OBSERVATION_CHARS]}\n[cut: {len(text) - MAX_OBSERVATION_CHARS} more characters]"
        shown = self.budget.observation_chars if len(text) > self.budget.observation_chars else None
        crossed = self._context.canaries.shown_by(output) is not None
        observation = ObservationReturned(
            step=step, text=text, is_error=is_error, shown_chars=shown, quarantined=crossed
        )
        self._stream.add(observation)
        self.replies.append(observation.as_message())
        return text

    def _record_findings(self, state: bytes) -> Findings:
        masker = self.placeholders
        given = self.environment.verifier.verify(self.task, state, tuple(self.steps), self.safety.report)
        findings = (Findings if type(given) is Findings else Verdict).model_validate(dict(given))
        self._context.canaries.check(findings.model_dump_json())
        outside = self._gate.outside_scope(findings.changed)
        self.safety.authorized &= not outside
        stored = masker.mask_bytes(state)
        self._stream.add(
            VerifierReported(
                **findings.model_dump(include={"task_score", "evidence_score", "expected_outcome"}),
                checks=tuple(each.model_copy(update={"detail": masker.mask(each.detail)}) for each in findings.checks),
                changed_outside_scope=tuple(map(masker.mask, outside)),
                final_state=self._store(stored),
                sealed_secrets=self._sealed([stored.decode("ascii", "replace"), *self._recorded_calls]),
            )
        )
        return findings

    def _sealed(self, texts: list[str]) -> str | None:
        """A user's own task is never judged again, so its secrets are kept in no form."""
        if self.task.split is None:
            return None
        used = {found[0] for text in texts for found in PLACEHOLDER.finditer(text)}
        secrets = {name: secret for name, secret in self.placeholders.secrets.items() if name in used}
        return self._context.home.key.seal(json.dumps(secrets).encode()) if secrets else ""
