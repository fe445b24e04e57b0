"""Handing out assignments so that each counts once, whoever plays them and however often the run is interrupted."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby, islice

from tracelake.fleet.pools import WorkerPool
from tracelake.lakehouse.lake import Lake
from tracelake.rollout.incidents import IncidentWatch
from tracelake.rollout.task_scopes import has_its_scope
from tracelake.stream.control_events import (
    Assignment,
    AssignmentsAccepted,
    AssignmentsIssued,
    EpisodeRef,
    Purpose,
)
from tracelake.stream.episode_events import Revisions

_ASSIGNMENTS_A_REST = 4000
# Filling a large fleet takes long, and its heartbeats and episodes must be read meanwhile.
_ORDERS_A_POLL = 64


class Router:
    def __init__(self, lake: Lake, run_id: str, environments: Mapping[str, Revisions], pool: WorkerPool) -> None:
        """In the background, the router and its pool must have `lake` and its home to themselves."""
        self._lake, self._run_id, self._environments, self._pool = lake, run_id, environments, pool
        self._control = lake.home.journal().new_stream("ctl", run_id)
        self._incidents = IncidentWatch(lake, environments)
        self._wanted: dict[str, Assignment] = {}
        self._backlog: dict[str, Assignment] = {}
        self._ended: dict[str, EpisodeRef] = {}
        self._accepted: set[str] = set()
        self._attempts: Counter[str] = Counter()
        self._unended: Counter[str] = Counter()
        """By group, of those that are wanted."""
        self.ended_groups: set[str] = set()
        """Those that can be settled at once."""
        self.enough_groups = math.inf
        """While so many have ended, no more is issued in the background."""
        self.update = 0
        """The update whose weights the pool now plays with, or an earlier one."""
        self.begun_at: dict[str, int] = {}
        """By group, `update` when the first of it was issued."""
        self._turn = threading.Lock()
        self._fault: Exception | None = None

    def recover(self, updates: Mapping[str, int] | None = None) -> None:
        """Take up the work of a process that died. `updates` says which update each policy version played for."""
        lake = self._lake
        for payload in lake.run_payloads(self._run_id, AssignmentsIssued, AssignmentsAccepted):
            if isinstance(payload, AssignmentsIssued):
                for each in payload.assignments:
                    self._attempts[each.assignment_id] = max(each.attempt, self._attempts[each.assignment_id])
                    if updates and payload.policy_version in updates:
                        self._note_issue(each, updates[payload.policy_version])
            elif isinstance(payload, AssignmentsAccepted):
                self._ended |= payload.episodes
        self._accepted = set(self._ended)
        query = """SELECT episode_id FROM episodes
                   WHERE run_id = ? AND status <> 'abandoned' AND reward IS NOT NULL AND NOT withdrawn AND NOT rescored
                   AND assignment_id IN (SELECT unnest(?))"""
        rows = lake.query(query, self._run_id, [*self._attempts.keys() - self._accepted, ""])
        for record in lake.records([row["episode_id"] for row in rows]).values():
            is_scoped = has_its_scope(record.first, record.started, lake.home.trust)
            if is_scoped and record.started.revisions == self._environments.get(record.started.environment or ""):
                self._ended.setdefault(record.started.assignment_id or "", record.ref)
        self._pool.recover()

    def want(self, assignments: Sequence[Assignment]) -> None:
        """Have them played, in this order, as room comes free. Asking twice changes nothing."""
        with self._turn:
            new = {each.assignment_id: each for each in assignments if each.assignment_id not in self._wanted}
            self._wanted |= new
            for name, each in new.items():
                if name not in self._ended and not self._pool.is_playing(name):
                    self._backlog[name] = each
                self._count(each, name not in self._ended)

    def settle(
        self, assignments: Sequence[Assignment], on_progress: Callable[[int], None] = lambda _: None
    ) -> dict[str, EpisodeRef]:
        """Wait until each assignment has an episode."""
        self.want(assignments)
        missing = [each.assignment_id for each in assignments]

        def has_ended() -> bool:
            before, missing[:] = len(missing), [name for name in missing if name not in self._ended]
            if len(missing) < before:
                on_progress(len(assignments) - len(missing))
            return not missing

        self.wait_until(has_ended)
        with self._turn:
            self._incidents.refuse_if_open()
            settled = {each.assignment_id: self._hand_over(each.assignment_id) for each in assignments}
            void = [each for each in assignments if not self._pool.still_counts(settled[each.assignment_id])]
        return settled | self.settle(void) if void else settled

    def wait_until(self, holds: Callable[[], bool]) -> None:
        """Have the wanted assignments played meanwhile. Nothing changes while `holds` looks."""
        while True:
            with self._turn:
                if self._fault:
                    raise self._fault
                if holds():
                    return
                self._turn_over()
            time.sleep(self._rest_seconds)

    def accept(self, purpose: Purpose, settled: Mapping[str, EpisodeRef]) -> None:
        """Make these the episodes that count. Until then, a resume plays those with no reward again."""
        if new := {name: episode for name, episode in settled.items() if name not in self._accepted}:
            with self._turn:
                self._control.record(AssignmentsAccepted(episodes=new, purpose=purpose))

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Keep the pool busy while the caller does other things. `settle` raises what goes wrong meanwhile."""
        stopping = threading.Event()

        def keep_going() -> None:
            try:
                while not stopping.wait(self._rest_seconds):
                    with self._turn:
                        self._turn_over(issue=len(self.ended_groups) < self.enough_groups)
            except Exception as error:
                self._fault = error

        thread = threading.Thread(target=keep_going, daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            self._lake.home.outages.give_up()
            raise
        finally:
            stopping.set()
            thread.join()

    @property
    def _rest_seconds(self) -> float:
        """A poll looks at every assignment that is out, so a large fleet is polled less often."""
        return self._pool.rest_seconds * max(1, (len(self._wanted) - len(self._backlog)) / _ASSIGNMENTS_A_REST)

    def _turn_over(self, *, issue: bool = True) -> None:
        fair_share = len(self._backlog) / max(1, self._pool.size)
        for order in range(_ORDERS_A_POLL if issue else 0):
            if not (self._backlog and (room := self._pool.room()) and (chosen := self._next(*room, fair_share))):
                break
            if not order:
                self._incidents.refuse_if_open()
            self._attempts.update(each.assignment_id for each in chosen)
            numbered = [each.model_copy(update={"attempt": self._attempts[each.assignment_id]}) for each in chosen]
            self._pool.give(numbered, self._control)
            for each in chosen:
                del self._backlog[each.assignment_id]
                self._note_issue(each, self.update)
        polled = self._pool.collect()
        for name, episode in polled.ended.items():
            if name in self._attempts and name not in self._ended:
                self._ended[name] = episode
                self._backlog.pop(name, None)
                if name in self._wanted:
                    self._count(self._wanted[name], -1)
        if again := [name for name in polled.returned if name in self._wanted and name not in self._ended]:
            self._backlog = {name: self._wanted[name] for name in again} | self._backlog

    def _next(self, free: int, slots: int, enough: float) -> list[Assignment]:
        """Whole groups, which share their prompt, unless a group is larger than all of a worker's slots."""
        chosen: list[Assignment] = []
        for group_id, members in groupby(self._backlog.values(), lambda each: each.group_id):
            group = list(islice(members, slots + 1))
            if len(chosen) + len(group) > free:
                return chosen + group[: free - len(chosen)] if group_id is None or len(group) > slots else chosen
            chosen += group
            if len(chosen) >= enough:
                break
        return chosen

    def _note_issue(self, assignment: Assignment, update: int) -> None:
        if group := assignment.group_id:
            self.begun_at[group] = min(update, self.begun_at.get(group, update))

    def _count(self, assignment: Assignment, more_unended: int) -> None:
        if group := assignment.group_id:
            self._unended[group] += more_unended
            (self.ended_groups.discard if self._unended[group] else self.ended_groups.add)(group)

    def _hand_over(self, name: str) -> EpisodeRef:
        if (group := self._wanted.pop(name).group_id) in self.ended_groups:
            del self._unended[group]
            self.ended_groups.remove(group)
            self.begun_at.pop(group, None)
        del self._attempts[name]
        return self._ended.pop(name)
