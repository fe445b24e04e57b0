"""A worker process: it takes orders from any run of its home, plays them, and says that it is alive."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from tracelake.core.background import in_background
from tracelake.core.errors import Outage, TracelakeError
from tracelake.core.files import validated
from tracelake.fleet.pulse import Pulse
from tracelake.fleet.weight_cache import weight_cache
from tracelake.policy.backends.base import Generator
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.checkpoints import ordered_folder
from tracelake.policy.config import Device
from tracelake.policy.model import device_named
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.config import PlaySettings
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by, open_program
from tracelake.rollout.provenance import revisions_of
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_environment
from tracelake.stream.control_events import (
    ORDER_PROTOCOL,
    Assignment,
    AssignmentsIssued,
    Orders,
    PublishedPolicy,
    WorkerReported,
)
from tracelake.stream.episode_events import Payload
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.watch import trusted_records

_IDLE_SECONDS = 0.2
_MAX_REFUSALS, _MAX_REASON_CHARS = 16, 500


@dataclass
class RunSession:
    """The work for one purpose of one run."""

    scheduler: EpisodeScheduler
    agent: Agent
    generator: Generator | None = None
    policy: PublishedPolicy | None = None
    folder: Path | None = None


@dataclass(eq=False)
class _Order:
    run_id: str
    router: str
    orders: Orders
    assignments: tuple[Assignment, ...]
    folder: Future[Path] | None = None
    """None if it needs no checkpoint, or its version is loaded already."""

    @property
    def session(self) -> tuple[object, ...]:
        """In RL a session takes up each newer version. An evaluation must stay with its own."""
        orders = self.orders
        return self.run_id, orders.attempt, orders.purpose, None if orders.purpose == "rl" else orders.policy


class WorkerProcess:
    def __init__(
        self, home: Home, slots: int, device: Device, announce: Callable[[str], None], given: Sequence[Environment] = ()
    ) -> None:
        """`given` are environments that are not installed."""
        self._given = {each.name: each for each in given}
        device_named(device)
        self._home, self._slots, self._device, self._announce = home, slots, device, announce
        self._pulse = Pulse(home, self._state)
        self.name = self._pulse.worker
        self.episodes = 0
        self._sessions: dict[tuple[object, ...], RunSession] = {}
        self._attempts: dict[str, int] = {}
        """The latest of each run."""
        self._has_stale_weights = False
        self._waiting: list[_Order] = []
        self._refusals: dict[str, str] = {}
        self._lane: str | None = None
        self._roster_due = 0.0

    def serve(self, is_leaving: Callable[[], bool]) -> None:
        """Once `is_leaving`, take no more orders, and return when the running episodes have ended."""
        try:
            with self._home.outages.waited_out(self._announce, unless=lambda: is_leaving() and not self._playing):
                self._serve(is_leaving)
        except Outage:
            if not is_leaving() or self._playing:
                raise
        if self._breached:
            raise TracelakeError("a boundary was crossed on this worker; start it again once the incident is closed")

    def _serve(self, is_leaving: Callable[[], bool]) -> None:
        self._home.require_role("worker", "playing episodes")
        lease, outages = self._home.settings.fleet.lease_seconds, self._home.outages
        with ExitStack() as cleanup:
            cleanup.enter_context(self._pulse.beating())
            self._weights = cleanup.enter_context(weight_cache(self._home, self.name))
            cleanup.callback(self._end_sessions)
            cleanup.callback(outages.give_up)
            with closing(self._home.log.inbox(self.name, lease)) as inbox:
                while not is_leaving() and not self._breached:
                    seconds = 0 if self._playing or self._waiting else _IDLE_SECONDS
                    self._move_to(outages.outlast("Kafka", inbox.lane))
                    for event, issued in self._trusted(outages.outlast("Kafka", partial(inbox.take, seconds))):
                        if isinstance(issued, AssignmentsIssued) and event.stream_id not in self._refusals:
                            self._receive(event, issued)
                    self._obey_those_ready()
                    self._step()
                if self._playing:
                    self._move_to(None)
            while self._playing:
                self._step()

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

    def _trusted(self, records: Sequence[bytes]) -> list[tuple[Event, Payload]]:
        """The roster is read once in a lease, and at once for an order from a learner that may just have joined."""
        home = self._home
        orders = [*trusted_records(records, [AssignmentsIssued.type], home)]
        if len(orders) < len(records) or time.monotonic() > self._roster_due:
            home.fetch_roster()
            self._roster_due = time.monotonic() + home.settings.fleet.lease_seconds
            orders = [*trusted_records(records, [AssignmentsIssued.type], home)]
        if home.key.public in home.trust.revoked:
            home.require_role("worker", "playing episodes")
        return orders

    def _receive(self, event: Event, issued: AssignmentsIssued) -> None:
        if (orders := issued.orders) is None:
            return
        order = _Order(run_id := event.run_id or "", event.stream_id, orders, issued.assignments)
        self._attempts[run_id] = max(orders.attempt, self._attempts.get(run_id, 0))
        if self._is_void(order):
            return
        if orders.policy and not self._is_loaded(order):
            fetches = (each.folder for each in self._waiting if each.folder and each.orders.policy == orders.policy)
            order.folder = next(fetches, None) or in_background(partial(ordered_folder, self._weights, orders))[0]
        self._waiting.append(order)

    def _is_void(self, order: _Order) -> bool:
        """Its learner has been replaced, or has given the assignments to someone else by now."""
        orders, limits = order.orders, self._home.settings.fleet
        if orders.attempt < self._attempts[order.run_id]:
            return True
        # After a rebalance, it may have been meant for another. Then only the clocks can tell.
        if orders.worker != self.name:
            return datetime.now(UTC) > orders.start_by
        return self._pulse.age_of(orders.heard) > limits.lease_seconds + limits.heartbeat_seconds

    def _is_loaded(self, order: _Order) -> bool:
        session, wanted = self._sessions.get(order.session), order.orders.policy
        return session is not None and not (wanted and session.policy and wanted.step > session.policy.step)

    def _obey_those_ready(self) -> None:
        if not self._playing:
            wait([each.folder for each in self._waiting if each.folder], _IDLE_SECONDS, FIRST_COMPLETED)
        # An order that needs no checkpoint goes first, before another can end its idle session.
        ready = [each for each in self._waiting if each.folder is None]
        ready += [each for each in self._waiting if each.folder and each.folder.done()]
        for order in ready:
            self._waiting.remove(order)
            if order.router not in self._refusals:
                self._obey_or_refuse(order)
            self._has_stale_weights |= order.folder is not None
        if self._has_stale_weights and not self._waiting:
            self._weights.keep_only(each.folder for each in self._sessions.values() if each.folder)
            self._has_stale_weights = False

    def _obey_or_refuse(self, order: _Order) -> None:
        """What is wrong with one run must not cost the others their worker."""
        try:
            self._obey(order)
        except (TracelakeError, FileNotFoundError) as error:
            # The learner issues it again. An old order may name a checkpoint that has been removed since.
            if (isinstance(error, Outage) and error.can_pass) or self._is_void(order):
                self._announce(f"warning: an order of run {order.run_id} is left to others: {error}")
                return
            reason = self._home.masker.mask(str(error))[:_MAX_REASON_CHARS]
            self._refusals = dict([*self._refusals.items(), (order.router, reason)][-_MAX_REFUSALS:])
            self._announce(f"refusing the orders of run {order.run_id}: {reason}")
            self._pulse.hurry(on_record=True)

    def _obey(self, order: _Order) -> None:
        if not self._is_loaded(order):
            # Another order may have ended the idle session that this one was counting on.
            if order.orders.policy and not order.folder:
                order.folder = in_background(partial(ordered_folder, self._weights, order.orders))[0]
                self._waiting.append(order)
                return
            self._load(order, order.folder.result() if order.folder else None)
        # Fetching and loading may have taken long.
        if not self._is_void(order):
            session = self._sessions[order.session]
            session.scheduler.start(session.agent, order.assignments)

    def _load(self, order: _Order, folder: Path | None) -> None:
        if (session := self._sessions.get(order.session)) and session.generator and folder and order.orders.policy:
            session.generator.switch(folder, order.orders.policy.policy_version)
            session.policy, session.folder = order.orders.policy, folder
            return
        for idle in [name for name, each in self._sessions.items() if not each.scheduler.playing]:
            self._sessions.pop(idle).scheduler.close()
        self._sessions[order.session] = self._begin_session(order.run_id, order.orders, folder)
        self._announce(f"playing for run {order.run_id} ({order.orders.purpose})")

    def _begin_session(self, run_id: str, orders: Orders, folder: Path | None) -> RunSession:
        settings = validated(PlaySettings, orders.settings, f"the orders of run {run_id}")
        environments = [self._given.get(name) or load_environment(name) for name in settings.environments]
        for environment in environments:
            environment.check_machine()
            if (ours := revisions_of(environment)) != (theirs := settings.revisions.get(environment.name)):
                raise TracelakeError(f"{environment.name} has the revisions {ours} here, and {theirs} at the learner")
        context = EpisodeContext(self._home, self._announce, run_id, settings.budget, settings.reward, worker=self.name)
        scheduler = EpisodeScheduler(context, {each.name: each for each in environments})
        if not (folder and orders.policy):
            return RunSession(scheduler, ReferenceAgent())
        if (program := open_program(settings)) and program.code.version != settings.agent_version:
            raise TracelakeError(f"the agent's code here is not the learner's: {program.code.name}")
        version = orders.policy.policy_version
        generator = open_generator(
            folder, version, settings.temperature, dtype=settings.dtype, device=self._device, vllm=settings.vllm
        )
        return RunSession(scheduler, driven_by(program, ModelAgent(generator)), generator, orders.policy, folder)

    def _state(self) -> WorkerReported:
        is_waiting = self._home.outages.is_under_way
        return WorkerReported(
            lane=None if is_waiting else self._lane,
            slots=self._slots,
            playing=self._playing,
            refusals=self._refusals,
            protocol=ORDER_PROTOCOL,
            waiting=is_waiting,
        )

    def _move_to(self, lane: str | None) -> None:
        if lane != self._lane:
            self._lane = lane
            self._pulse.hurry()
