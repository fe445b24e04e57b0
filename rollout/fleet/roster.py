"""The router's view of a fleet: who is alive, and who holds which assignment."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tracelake.lakehouse.lake import Lake
from tracelake.rollout.abandonment import unfinished
from tracelake.rollout.config import PlaySettings
from tracelake.rollout.crew import Crew, News
from tracelake.stream.control_events import (
    Assignment,
    AssignmentsIssued,
    EpisodeRef,
    Orders,
    PublishedPolicy,
    WorkerReported,
)
from tracelake.stream.episode_events import EpisodeEnded, EpisodeStarted
from tracelake.stream.errors import TracelakeError
from tracelake.stream.event import Event
from tracelake.stream.journal import Stream
from tracelake.stream.watch import Watch

# An order must stay small enough to be an event and not a blob.
_MAX_ORDER = 128
# The verifier still runs after an episode's own time is up.
_VERIFYING_SECONDS = 1800


@dataclass
class _Member:
    heard: float
    lane: str | None = None
    slots: int = 0
    left: bool = False


@dataclass(frozen=True)
class _Hold:
    worker: str
    until: float
    episode_id: str | None = None
    """None until the worker has started it."""


class Fleet(Crew):
    rest_seconds = 0.02
    policy: PublishedPolicy
    """The newest version, which orders name from now on."""

    def __init__(self, lake: Lake, run_id: str, settings: PlaySettings, announce: Callable[[str], None]) -> None:
        self._lake, self._run_id, self._settings, self._announce = lake, run_id, settings, announce
        self._limits = lake.home.settings.fleet
        self._watch = Watch(lake.home, [WorkerReported.type, EpisodeStarted.type, EpisodeEnded.type])
        self._members: dict[str, _Member] = {}
        self._holds: dict[str, _Hold] = {}
        self._load: Counter[str] = Counter()
        self._assignments: dict[str, str] = {}
        """By the id of each running episode, also of one that was given up for lost."""
        self._waiting_since: float | None = None
        self.check: Callable[[], None] = lambda: None
        """Raises if waiting is of no use."""

    def is_gone(self, worker: str | None) -> bool:
        return worker is not None and worker not in self._members

    def is_playing(self, assignment_id: str) -> bool:
        return assignment_id in self._holds

    def wait_for_stragglers(self) -> None:
        """Long enough to tell whether those who still hold an episode are alive."""
        deadline = time.monotonic() + self._limits.lease_seconds + self._limits.heartbeat_seconds
        while self._holds and time.monotonic() < deadline:
            time.sleep(self.rest_seconds)
            self.collect()

    def recover(self) -> None:
        for started, chain in unfinished(self._lake, self._run_id):
            if started.worker:
                self._members.setdefault(started.worker, _Member(time.monotonic()))
                self._note_start(chain[0], started)

    def room(self) -> tuple[int, int] | None:
        self._waiting_since = self._waiting_since or time.monotonic()
        worker = self._freest()
        free = self._members[worker].slots - self._load[worker] if worker else 0
        return (min(free, _MAX_ORDER), min(self._members[worker].slots, _MAX_ORDER)) if worker and free > 0 else None

    def give(self, assignments: Sequence[Assignment], control: Stream) -> None:
        worker, lease = self._freest(), self._limits.lease_seconds
        assert worker is not None
        lane = self._members[worker].lane or ""
        start_by = datetime.now(UTC) + timedelta(seconds=lease)
        issued = AssignmentsIssued(
            policy_version=self.policy.policy_version,
            deadline=start_by + timedelta(seconds=self._settings.budget.seconds),
            assignments=tuple(assignments),
            orders=Orders(
                lane=lane, start_by=start_by, policy=self.policy, settings=self._settings.model_dump(mode="json")
            ),
        )
        self._lake.home.log.deliver([(lane, control.record(issued).encode())])
        until = time.monotonic() + lease + self._limits.heartbeat_seconds
        for each in assignments:
            self._hold(each.assignment_id, _Hold(worker, until))

    def collect(self) -> News:
        # Before reading, so that a slow read is not taken for the workers' silence.
        now, news = time.monotonic(), News()
        for event, payload in self._watch.news():
            match payload:
                case WorkerReported():
                    self._note_report(event.stream_id, payload)
                case EpisodeStarted() if event.run_id == self._run_id and payload.worker:
                    self._note_start(event, payload)
                case EpisodeEnded() if (name := self._assignments.pop(event.stream_id, None)) is not None:
                    news.ended.setdefault(name, EpisodeRef(episode_id=event.stream_id, hash=event.hash))
                    self._hold(name, None)
        for worker in [name for name, each in self._members.items() if now - each.heard > self._limits.lease_seconds]:
            if not self._members.pop(worker).left:
                self._announce(f"worker {worker} is lost")
        for name, hold in list(self._holds.items()):
            if now > hold.until or hold.worker not in self._members:
                (news.lost if hold.episode_id else news.unstarted).append(name)
                self._hold(name, None)
        self._give_up_if_idle(now)
        return news

    def _freest(self) -> str | None:
        reachable = [name for name, each in self._members.items() if each.lane is not None]
        return max(reachable, key=lambda name: self._members[name].slots - self._load[name], default=None)

    def _hold(self, name: str, hold: _Hold | None) -> None:
        if old := self._holds.pop(name, None):
            self._load[old.worker] -= 1
        if hold:
            self._holds[name] = hold
            self._load[hold.worker] += 1

    def _note_report(self, worker: str, report: WorkerReported) -> None:
        if report.left:
            # Its last episodes may lie in other partitions, yet to be read, so its lease still runs out as usual.
            self._announce(f"worker {worker} has left")
        elif worker not in self._members:
            self._announce(f"worker {worker} has joined, with {report.slots} slots")
        self._members[worker] = _Member(time.monotonic(), report.lane, report.slots, report.left)

    def _note_start(self, event: Event, started: EpisodeStarted) -> None:
        name, now = started.assignment_id or "", time.monotonic()
        self._assignments[event.stream_id] = name
        until = now + self._settings.budget.seconds + _VERIFYING_SECONDS
        self._members.setdefault(started.worker or "", _Member(now))
        self._hold(name, _Hold(started.worker or "", until, event.stream_id))
        self._waiting_since = None

    def _give_up_if_idle(self, now: float) -> None:
        self.check()
        if any(hold.episode_id for hold in self._holds.values()):
            self._waiting_since = None
        elif now - (self._waiting_since or now) > self._limits.wait_seconds:
            cause = "do their clocks agree with this one?" if self._members else "start one with `tracelake worker`"
            raise TracelakeError(f"no worker has taken an assignment for {self._limits.wait_seconds:g} s; {cause}")
