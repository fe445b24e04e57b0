"""The router's view of a fleet: who is alive, and who holds which assignment."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import cast

from tracelake.core.display import counted
from tracelake.core.errors import TracelakeError
from tracelake.fleet.abandonment import unfinished
from tracelake.fleet.pools import PollResult, WorkerPool
from tracelake.lakehouse.lake import Lake
from tracelake.rollout.config import Budget, PlaySettings
from tracelake.rollout.episode import is_spoiled
from tracelake.rollout.task_scopes import has_its_scope, with_signed_scope
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_task
from tracelake.stream.control_events import (
    ORDER_PROTOCOL,
    Assignment,
    AssignmentsIssued,
    EpisodeRef,
    Orders,
    PublishedPolicy,
    Purpose,
    WorkerReported,
)
from tracelake.stream.episode_events import EpisodeEnded, EpisodeStarted
from tracelake.stream.event import Event
from tracelake.stream.heartbeats import Listener
from tracelake.stream.journal import Stream
from tracelake.stream.watch import Watch

# An order must stay small enough to be an event and not a blob.
_MAX_ORDER = 128
# The verifier still runs after an episode's own time is up.
_VERIFYING_SECONDS = 1800
# A broken worker fails fast, and so would always have the most room.
_FAILURES_TO_REST, _RESTING_LEASES, _MAX_RETRIES = 4, 4, 2
_MAX_LOSSES = 5
_HEARTBEAT_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Briefing:
    """Who is to play, and how."""

    policy: PublishedPolicy | None
    settings: PlaySettings
    prompting_hash: str | None = None


@dataclass
class _WorkerState:
    heard: float
    """By the pool's clock, and the next by the machine's."""
    read_at: float = 0.0
    seq: int = 0
    lane: str | None = None
    slots: int = 0
    left: bool = False
    refusal: str | None = None
    failures: int = 0
    """Episodes in a row whose infrastructure failed."""
    failed_at: float = 0.0
    waiting_since: float | None = None


@dataclass(frozen=True)
class _Hold:
    worker: str
    until: float
    episode_id: str | None = None
    """None until the worker has started it."""


class RemotePool(WorkerPool):
    rest_seconds = 0.02

    def __init__(
        self,
        lake: Lake,
        run_id: str,
        attempt: int,
        budget: Budget,
        environments: Sequence[Environment],
        announce: Callable[[str], None],
    ) -> None:
        self._environments = {each.name: each for each in environments}
        self._lake, self._run_id, self._budget, self._announce = lake, run_id, budget, announce
        self._attempt = attempt
        self._briefings: dict[str, Briefing] = {}
        self._limits = lake.home.settings.fleet
        self._watch = Watch(lake.home, [WorkerReported.type, EpisodeStarted.type, EpisodeEnded.type])
        self._heartbeats, self._heartbeats_due = Listener(lake.home), 0.0
        self._now, self._polled_at = 1.0, time.monotonic()
        """The pool's clock runs only while it listens, so its own outage or pause is not taken for others' silence."""
        self._unsent: list[tuple[str, bytes]] = []
        self._control: Stream | None = None
        self._next_worker: str | None = None
        self._signers: dict[str, str | None] = {}
        """Of the ended episodes that the router has yet to hand over."""
        self._lost_over: dict[str, set[str]] = defaultdict(set)
        """By assignment, the workers that fell silent while they played it."""
        self._workers: dict[str, _WorkerState] = {}
        self._holds: dict[str, _Hold] = {}
        self._load: Counter[str] = Counter()
        self._retries: Counter[str] = Counter()
        self._running: dict[str, EpisodeStarted] = {}
        """By the id of each running episode, also of one that was given up for lost."""
        self._waiting_since: float | None = None
        self._said_waiting = False
        self.checks: list[Callable[[], None]] = []
        """Each raises if going on is of no use."""

    @property
    def size(self) -> int:
        return len(self._able())

    def publish(self, purpose: Purpose, briefing: Briefing) -> None:
        """From now on it goes with the assignments whose ids begin with `purpose`."""
        self._briefings[purpose] = briefing

    def is_gone(self, worker: str | None) -> bool:
        return worker is not None and worker not in self._workers

    def is_playing(self, assignment_id: str) -> bool:
        return assignment_id in self._holds

    def still_counts(self, episode: EpisodeRef) -> bool:
        signer = self._signers.pop(episode.episode_id, None)
        return signer is None or self._lake.home.trust.allows(signer, "worker", episode.hash)

    def wait_for_stragglers(self) -> None:
        """Long enough to tell whether those who still hold an episode are alive."""
        deadline = self._now + self._limits.lease_seconds + self._limits.heartbeat_seconds
        while self._holds and self._now < deadline:
            time.sleep(self.rest_seconds)
            self.collect()

    def recover(self) -> None:
        for started, chain in unfinished(self._lake, self._run_id):
            if started.worker:
                self._workers.setdefault(started.worker, _WorkerState(self._now))
                self._note_start(chain[0], started)

    def room(self) -> tuple[int, int] | None:
        self._waiting_since = self._waiting_since or self._now
        worker = self._next_worker = self._freest()
        free = self._workers[worker].slots - self._load[worker] if worker else 0
        return (min(free, _MAX_ORDER), min(self._workers[worker].slots, _MAX_ORDER)) if worker and free > 0 else None

    def give(self, assignments: Sequence[Assignment], control: Stream) -> None:
        worker, lease = self._next_worker, self._limits.lease_seconds
        assert worker is not None
        self._control = control
        state, start_by = self._workers[worker], datetime.now(UTC) + timedelta(seconds=lease)
        deadline = start_by + timedelta(seconds=self._budget.seconds)
        for purpose, members in groupby(assignments, lambda each: each.assignment_id.partition("/")[0]):
            briefing = self._briefings[purpose]
            orders = Orders(
                lane=state.lane or "",
                start_by=start_by,
                policy=briefing.policy,
                settings=briefing.settings.model_dump(mode="json"),
                prompting_hash=briefing.prompting_hash,
                purpose=cast(Purpose, purpose),
                attempt=self._attempt,
                worker=worker,
                heard=state.seq,
            )
            issued = AssignmentsIssued(
                policy_version=briefing.policy.policy_version if briefing.policy else "reference",
                deadline=deadline,
                assignments=tuple(self._with_scopes(members, deadline)),
                orders=orders,
            )
            self._unsent.append((orders.lane, control.add(issued).encode()))
        until = self._now + lease + self._limits.heartbeat_seconds
        for each in assignments:
            self._hold(each.assignment_id, _Hold(worker, until))

    def collect(self) -> PollResult:
        if self._control and self._unsent:
            self._control.commit()
            self._lake.home.log.deliver(self._unsent)
            self._unsent = []
        before, self._polled_at = self._polled_at, time.monotonic()
        self._now += min(self._polled_at - before, self._limits.heartbeat_seconds)
        now, result = self._now, PollResult()
        if self._polled_at > self._heartbeats_due:
            self._heartbeats_due = self._polled_at + _HEARTBEAT_POLL_SECONDS
            for worker, heard in self._heartbeats.news().items():
                self._note_report(worker, heard.event.seq, heard.report)
        for event, payload in self._watch.news():
            match payload:
                case WorkerReported() if payload.protocol < ORDER_PROTOCOL:
                    self._note_report(event.stream_id, event.seq, payload)
                case EpisodeStarted() if event.run_id == self._run_id and payload.worker:
                    self._note_start(event, payload)
                case EpisodeEnded() if event.stream_id in self._running:
                    self._note_end(event, payload, result)
        for worker in [name for name, each in self._workers.items() if now - each.heard > self._limits.lease_seconds]:
            if not self._workers.pop(worker).left:
                self._announce(f"worker {worker} is lost")
        stalled = self._stalled()
        for name, hold in list(self._holds.items()):
            if now > hold.until or hold.worker not in self._workers or hold.worker in stalled or self._is_refused(hold):
                result.returned.append(name)
                self._hold(name, None)
                if hold.episode_id:
                    self._note_loss(name, hold, is_overdue=now > hold.until)
        self._give_up_if_idle(now)
        return result

    def _stalled(self) -> set[str]:
        """Those that have been cut off from a service for a lease, while another is not."""
        since = self._now - self._limits.lease_seconds
        found = {name for name, each in self._workers.items() if (each.waiting_since or since) < since}
        return found if found and self._able() else set()

    def _note_loss(self, name: str, hold: _Hold, *, is_overdue: bool) -> None:
        """An assignment may be what kills or hangs its workers. One that is heard from again was only cut off."""
        self._lost_over[name].add(hold.episode_id or "" if is_overdue else hold.worker)
        if len(self._lost_over[name] - self._workers.keys()) >= _MAX_LOSSES:
            raise TracelakeError(f"{_MAX_LOSSES} workers were lost while playing assignment {name}")

    def _with_scopes(self, assignments: Iterable[Assignment], deadline: datetime) -> Iterator[Assignment]:
        for (name, task_id), members in groupby(assignments, attrgetter("environment", "task_id")):
            scope = load_task(self._environments[name], task_id).scope
            yield from (with_signed_scope(self._lake.home, each, scope, deadline) for each in members)

    def _able(self) -> list[str]:
        """Those that keep failing rest for a while, unless all do."""
        rested = self._now - _RESTING_LEASES * self._limits.lease_seconds
        willing = {name: each for name, each in self._workers.items() if each.lane is not None and not each.refusal}
        sound = [name for name, each in willing.items() if each.failures < _FAILURES_TO_REST or each.failed_at < rested]
        return sound or list(willing)

    def _freest(self) -> str | None:
        # A worker takes an order for old if the heartbeat that dates it is.
        since = time.monotonic() - self._limits.lease_seconds
        fresh = (name for name in self._able() if self._workers[name].read_at > since)
        return max(fresh, key=lambda name: self._workers[name].slots - self._load[name], default=None)

    def _is_refused(self, hold: _Hold) -> bool:
        return hold.episode_id is None and self._workers[hold.worker].refusal is not None

    def _hold(self, name: str, hold: _Hold | None) -> None:
        if old := self._holds.pop(name, None):
            self._load[old.worker] -= 1
        if hold:
            self._holds[name] = hold
            self._load[hold.worker] += 1

    def _note_report(self, worker: str, seq: int, report: WorkerReported) -> None:
        if report.left:
            # Its last episodes may lie in other partitions, yet to be read, so its lease still runs out as usual.
            self._announce(f"worker {worker} has left")
        elif worker not in self._workers:
            self._announce(f"worker {worker} has joined, with {counted(report.slots, 'slot')}")
        state = self._workers.setdefault(worker, _WorkerState(0))
        state.heard, state.lane, state.slots, state.left = self._now, report.lane, report.slots, report.left
        state.seq, state.read_at = seq, time.monotonic()
        state.waiting_since = (state.waiting_since or self._now) if report.waiting else None
        outdated = report.protocol < ORDER_PROTOCOL and "it runs an earlier release of tracelake; upgrade it"
        if (
            refusal := outdated or report.refusals.get(self._control.id if self._control else "")
        ) and not state.refusal:
            state.refusal = refusal
            self._announce(f"worker {worker} refuses this run: {refusal}")

    def _note_end(self, event: Event, ended: EpisodeEnded, result: PollResult) -> None:
        """An episode with no reward is tried again, if there is a worker that has not just failed."""
        started = self._running.pop(event.stream_id)
        name, state = started.assignment_id or "", self._workers.get(started.worker or "", _WorkerState(0))
        is_held = (hold := self._holds.get(name)) is not None and hold.episode_id == event.stream_id
        # One that was given up is issued again. Its worker may have been frozen, which is not the agent's slowness.
        if not is_held and (ended.reward is None or (ended.stop_reason == "time_limit" and ended.authorized)):
            return
        self._hold(name, None)
        self._waiting_since = None
        if is_spoiled(ended):
            result.returned.append(name)
            return
        state.failures, state.failed_at = (state.failures + 1, self._now) if ended.reward is None else (0, 0)
        if state.failures == _FAILURES_TO_REST:
            self._announce(f"worker {started.worker} keeps failing: {ended.error}")
        worth_retrying = ended.reward is None and any(not self._workers[each].failures for each in self._able())
        if worth_retrying and self._retries[name] < _MAX_RETRIES:
            self._retries[name] += 1
            result.returned.append(name)
        else:
            del self._retries[name]
            self._lost_over.pop(name, None)
            self._signers[event.stream_id] = event.signer
            result.ended.setdefault(name, EpisodeRef(episode_id=event.stream_id, hash=event.hash))

    def _note_start(self, event: Event, started: EpisodeStarted) -> None:
        if not has_its_scope(event, started, self._lake.home.trust):
            self._announce(
                f"warning: episode {event.stream_id} does not count, as its scope was not signed for its task"
            )
            return
        name, now = started.assignment_id or "", self._now
        self._running[event.stream_id] = started
        until = now + self._budget.seconds + _VERIFYING_SECONDS
        self._workers.setdefault(started.worker or "", _WorkerState(now))
        self._hold(name, _Hold(started.worker or "", until, event.stream_id))
        self._waiting_since = None

    def _give_up_if_idle(self, now: float) -> None:
        for check in self.checks:
            check()
        refusals = [each.refusal for each in self._workers.values() if not each.left]
        if refusals and all(refusals):
            raise TracelakeError(f"every worker refuses this run: {refusals[0]}")
        if (
            not self._workers
            and not self._said_waiting
            and now - (self._waiting_since or now) > self._limits.heartbeat_seconds * 2
        ):
            self._said_waiting = True
            self._announce("waiting for a worker")
        is_waiting = any(each.waiting_since for each in self._workers.values())
        if is_waiting or any(hold.episode_id for hold in self._holds.values()):
            self._waiting_since = None
        elif now - (self._waiting_since or now) > self._limits.wait_seconds:
            cause = "see what they print" if self._workers else "start one with `tracelake worker`"
            raise TracelakeError(f"no worker has taken an assignment for {self._limits.wait_seconds:g} s; {cause}")
