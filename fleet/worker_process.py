"""A worker process: it takes orders from any run of its home, plays them, and says that it is alive."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from tracelake.core.background import in_background
from tracelake.core.errors import LogUnavailable, TracelakeError
from tracelake.core.files import validated
from tracelake.policy.backends.base import Generator
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.checkpoints import ordered_folder
from tracelake.policy.config import Device
from tracelake.policy.model import device_named
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import PlaySettings
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by, open_program
from tracelake.rollout.provenance import revisions_of
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_environment
from tracelake.stream.control_events import Assignment, AssignmentsIssued, Orders, PublishedPolicy, WorkerReported
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.watch import trusted_records

_IDLE_SECONDS = 0.2
_MAX_REFUSALS, _MAX_REASON_CHARS = 16, 500


@dataclass
class RunSession:
    """The work for one run."""

    scheduler: EpisodeScheduler
    agent: Agent
    generator: Generator
    policy: PublishedPolicy


@dataclass(eq=False)
class _Order:
    run_id: str
    router: str
    orders: Orders
    assignments: tuple[Assignment, ...]
    folder: Future[Path] | None
    """None if its version is loaded already."""


def _has_expired(orders: Orders) -> bool:
    return datetime.now(UTC) > orders.start_by


class WorkerProcess:
    def __init__(
        self, home: Home, slots: int, device: Device, announce: Callable[[str], None], given: Sequence[Environment] = ()
    ) -> None:
        """`given` are environments that are not installed."""
        home.require_role("worker", "playing episodes")
        self._given = {each.name: each for each in given}
        device_named(device)
        self._home, self._slots, self._device, self._announce = home, slots, device, announce
        self._beats = home.journal().new_stream("ctl", None)
        self._beating = threading.Lock()
        self.name = self._beats.id
        self.episodes = 0
        self._sessions: dict[str, RunSession] = {}
        self._waiting: list[_Order] = []
        self._refusals: dict[str, str] = {}
        self._lane: str | None = None
        self._roster_due = 0.0

    def serve(self, is_leaving: Callable[[], bool]) -> None:
        """Once `is_leaving`, take no more orders, and return when the running episodes have ended."""
        lease = self._home.settings.fleet.lease_seconds
        with ExitStack() as cleanup:
            self._keep_beating(cleanup)
            cleanup.callback(self._end_sessions)
            with closing(self._home.log.inbox(self.name, lease)) as inbox:
                while not is_leaving() and not self._breached:
                    records = inbox.take(0 if self._playing or self._waiting else _IDLE_SECONDS)
                    self._move_to(inbox.lane())
                    self._check_roster(records)
                    for event, issued in trusted_records(records, [AssignmentsIssued.type], self._home):
                        if isinstance(issued, AssignmentsIssued) and event.stream_id not in self._refusals:
                            self._receive(event, issued)
                    self._obey_those_ready()
                    self._step()
                if self._playing:
                    self._move_to(None)
            while self._playing:
                self._step()
        if self._breached:
            raise TracelakeError("a boundary was crossed on this worker; start it again once the incident is closed")

    @property
    def _playing(self) -> int:
        return sum(each.scheduler.playing for each in list(self._sessions.values()))

    @property
    def _breached(self) -> bool:
        return any(each.scheduler.context.breaches for each in self._sessions.values())

    def _end_sessions(self) -> None:
        for session in self._sessions.values():
            session.scheduler.close()

    def _step(self) -> None:
        for session in self._sessions.values():
            self.episodes += len(session.scheduler.step(session.agent))

    def _check_roster(self, orders: Sequence[bytes]) -> None:
        """Once in a lease, and at once for an order from a learner that may just have joined."""
        home = self._home
        is_unknown = sum(1 for _ in trusted_records(orders, [AssignmentsIssued.type], home)) < len(orders)
        if is_unknown or time.monotonic() > self._roster_due:
            self._roster_due = time.monotonic() + home.settings.fleet.lease_seconds
            # The learner does not rely on this, so an outage of the bucket can pass.
            with suppress(TracelakeError):
                home.fetch_roster()
        if home.key.public in home.trust.revoked:
            home.require_role("worker", "playing episodes")

    def _receive(self, event: Event, issued: AssignmentsIssued) -> None:
        if (orders := issued.orders) is None or _has_expired(orders):
            return
        run_id = event.run_id or ""
        fetches = (each.folder for each in self._waiting if each.folder and each.orders.policy == orders.policy)
        folder = None
        if not self._is_loaded(run_id, orders):
            folder = next(fetches, None) or in_background(partial(ordered_folder, self._home, orders))[0]
        self._waiting.append(_Order(run_id, event.stream_id, orders, issued.assignments, folder))

    def _is_loaded(self, run_id: str, orders: Orders) -> bool:
        return run_id in self._sessions and orders.policy.step <= self._sessions[run_id].policy.step

    def _obey_those_ready(self) -> None:
        if not self._playing:
            wait([each.folder for each in self._waiting if each.folder], _IDLE_SECONDS, FIRST_COMPLETED)
        # An order that needs no checkpoint goes first, before a new run's can end its idle session.
        ready = [each for each in self._waiting if each.folder is None]
        ready += [each for each in self._waiting if each.folder and each.folder.done()]
        for order in ready:
            self._waiting.remove(order)
            if order.router not in self._refusals:
                self._obey_or_refuse(order)

    def _obey_or_refuse(self, order: _Order) -> None:
        """What is wrong with one run must not cost the others their worker."""
        try:
            self._obey(order)
        except LogUnavailable:
            raise
        except TracelakeError as error:
            reason = self._home.masker.mask(str(error))[:_MAX_REASON_CHARS]
            self._refusals = dict([*self._refusals.items(), (order.router, reason)][-_MAX_REFUSALS:])
            self._announce(f"refusing the orders of run {order.run_id}: {reason}")
            self._report()

    def _obey(self, order: _Order) -> None:
        run_id, orders = order.run_id, order.orders
        if order.folder and not self._is_loaded(run_id, orders):
            self._load(run_id, orders, order.folder.result())
        # Fetching and loading may have taken so long that the router has given the assignments to someone else.
        if not _has_expired(orders):
            session = self._sessions[run_id]
            session.scheduler.start(session.agent, order.assignments)

    def _load(self, run_id: str, orders: Orders, folder: Path) -> None:
        if session := self._sessions.get(run_id):
            session.generator.switch(folder, orders.policy.policy_version)
            session.policy = orders.policy
            return
        for idle in [name for name, each in self._sessions.items() if not each.scheduler.playing]:
            self._sessions.pop(idle).scheduler.close()
        self._sessions[run_id] = self._begin_session(run_id, orders, folder)
        self._announce(f"playing for run {run_id}")

    def _begin_session(self, run_id: str, orders: Orders, folder: Path) -> RunSession:
        settings = validated(PlaySettings, orders.settings, f"the orders of run {run_id}")
        environments = [self._given.get(name) or load_environment(name) for name in settings.environments]
        for environment in environments:
            environment.check_machine()
            if (ours := revisions_of(environment)) != (theirs := settings.revisions.get(environment.name)):
                raise TracelakeError(f"{environment.name} has the revisions {ours} here, and {theirs} at the learner")
        if (program := open_program(settings)) and program.code.version != settings.agent_version:
            raise TracelakeError(f"the agent's code here is not the learner's: {program.code.name}")
        version = orders.policy.policy_version
        generator = open_generator(
            folder, version, settings.temperature, dtype=settings.dtype, device=self._device, vllm=settings.vllm
        )
        context = EpisodeContext(self._home, self._announce, run_id, settings.budget, settings.reward, worker=self.name)
        scheduler = EpisodeScheduler(context, {each.name: each for each in environments})
        return RunSession(scheduler, driven_by(program, ModelAgent(generator)), generator, orders.policy)

    def _move_to(self, lane: str | None) -> None:
        if lane != self._lane:
            self._lane = lane
            self._report()

    def _report(self, *, left: bool = False) -> None:
        with self._beating:
            lane = None if left else self._lane
            self._beats.record(
                WorkerReported(lane=lane, slots=self._slots, playing=self._playing, left=left, refusals=self._refusals)
            )

    def _keep_beating(self, cleanup: ExitStack) -> None:
        """From a thread, since one turn of a large model can outlast the lease."""
        stopping = threading.Event()

        def beat() -> None:
            is_heard = True
            while not stopping.wait(self._home.settings.fleet.heartbeat_seconds):
                is_heard = False
                with suppress(LogUnavailable):
                    self._report()
                    is_heard = True
            # With the log away, a farewell would only delay the exit.
            if is_heard:
                with suppress(LogUnavailable):
                    self._report(left=True)

        self._report()
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(stopping.set)
