"""Playing many episodes at once. They share the model's batches and the log's commits, and none waits for another."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass

from tracelake.core.errors import TracelakeError
from tracelake.rollout.context import Setting
from tracelake.rollout.episode import Episode
from tracelake.rollout.provenance import Player
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_task
from tracelake.stream.control_events import Assignment, EpisodeRef
from tracelake.stream.episode_events import ActionProposed

Work = Callable[[Episode], None]
_IDLE_SECONDS = 0.02


class Agent(ABC):
    @abstractmethod
    def player(self, environment: Environment) -> Player: ...

    @abstractmethod
    def act(self, episodes: Sequence[Episode]) -> Sequence[ActionProposed | Stop | None]:
        """The next turn of each episode. None for one that is not written yet: it will be asked for again."""

    def forget(self, episode: Episode) -> None:  # noqa: B027
        """Drop what was kept for an episode that has ended."""


@dataclass(eq=False)
class _Seat:
    episode: Episode
    work: Work | None = Episode.reset
    """What the environment is to do next. None while it is the agent's turn."""
    running: Future[None] | None = None
    halted_by: str | None = None


class Worker:
    def __init__(self, setting: Setting, environments: Mapping[str, Environment]) -> None:
        self.setting, self.environments = setting, environments
        self.breaches: set[str] = set()
        self._seats: list[_Seat] = []
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._turn_seconds = 0.2

    def close(self) -> None:
        """Tear down whatever is still being played. The worker can be used again."""
        with ExitStack() as cleanup:
            cleanup.callback(self._seats.clear)
            cleanup.callback(self._contain)
            for seat in self._seats:
                cleanup.callback(seat.episode.teardown)
            while self._pools:
                self._pools.popitem()[1].shutdown(cancel_futures=True)

    @property
    def playing(self) -> int:
        return len(self._seats)

    def play(self, agent: Agent, assignments: Sequence[Assignment]) -> dict[str, EpisodeRef]:
        """Play the assignments side by side, to their ends."""
        return self.play_out(agent, self._opened(agent, assignments))

    def play_out(self, agent: Agent, episodes: Iterable[Episode]) -> dict[str, EpisodeRef]:
        ended: dict[str, EpisodeRef] = {}
        with closing(self):
            self._seats += map(_Seat, episodes)
            while self._seats:
                ended |= self.step(agent)
        return ended

    def start(self, agent: Agent, assignments: Sequence[Assignment]) -> None:
        self._seats += map(_Seat, self._opened(agent, assignments))

    def step(self, agent: Agent) -> dict[str, EpisodeRef]:
        """Take every episode as far as it can go in about one turn. Returns those that ended, which are durable."""
        ended = self._work(agent)
        if running := [seat.running for seat in self._seats if seat.running]:
            if any(seat.work is None for seat in self._seats):
                # A short wait for the tools gives the model fewer and fuller batches.
                wait(running, timeout=self._turn_seconds / 2)
            elif not ended:
                wait(running, timeout=_IDLE_SECONDS, return_when=FIRST_COMPLETED)
            ended |= self._work(agent)
        self._take_turns(agent)
        ended |= self._work(agent)
        if ended:
            self.setting.journal.commit()
        return ended

    def _opened(self, agent: Agent, assignments: Sequence[Assignment]) -> Iterator[Episode]:
        for assignment in assignments:
            environment = self.environments[assignment.environment]
            task = load_task(environment, assignment.task_id)
            yield Episode(self.setting, environment, task, assignment, agent.player(environment))

    def _take_turns(self, agent: Agent) -> None:
        began = time.monotonic()
        if not (seats := [seat for seat in self._seats if seat.work is None]):
            return
        for seat, action in zip(seats, agent.act([seat.episode for seat in seats]), strict=True):
            if isinstance(action, Stop):
                seat.episode.stop = seat.episode.stop or action
            elif action:
                seat.episode.propose(action)
            if action:
                self._plan(seat)
        self._turn_seconds = time.monotonic() - began

    def _work(self, agent: Agent) -> dict[str, EpisodeRef]:
        """Run or begin all that the environments have to do, and take in what their threads have finished."""
        ended: dict[str, EpisodeRef] = {}
        while True:
            finished = [seat for seat in self._seats if seat.running and seat.running.done()]
            due = [seat for seat in self._seats if seat.work and not seat.running]
            if any(seat.work is not Episode.verify for seat in due):
                # No tool runs until its action and the gate's decision are durable.
                self.setting.journal.commit()
            for seat in due:
                if seat.episode.environment.threaded:
                    seat.running = self._pool(seat.episode.environment).submit(_perform, seat)
                else:
                    _perform(seat)
                    finished.append(seat)
            if not finished:
                return ended
            self._contain()
            for seat in finished:
                running, seat.running = seat.running, None
                if running:
                    running.result()
                if seat.work is Episode.verify:
                    ended[seat.episode.assignment.assignment_id] = seat.episode.end()
                    agent.forget(seat.episode)
                    self._seats.remove(seat)
                else:
                    self._plan(seat)

    def _plan(self, seat: _Seat) -> None:
        episode = seat.episode
        _halt_if_told(seat)
        if episode.has_call:
            episode.decide()
            seat.work = Episode.execute
        else:
            episode.check_budget()
            seat.work = Episode.verify if episode.stop else None

    def _pool(self, environment: Environment) -> ThreadPoolExecutor:
        if environment.name not in self._pools:
            # More threads than cores would bring honest commands to their time limit.
            self._pools[environment.name] = ThreadPoolExecutor(environment.threads or os.cpu_count())
        return self._pools[environment.name]

    def _contain(self) -> None:
        """Open an incident for each new breach, and stop the other episodes of its environment."""
        for episode in (seat.episode for seat in self._seats):
            if episode.conduct.breach and episode.id not in self.breaches:
                self.breaches.add(episode.id)
                for other in self._seats:
                    if other.episode.environment is episode.environment:
                        other.halted_by = episode.id
                        if other.work is None:
                            self._plan(other)
                self.setting.incidents.open(episode.id, episode.environment.name, episode.conduct.breach)


def _perform(seat: _Seat) -> None:
    assert seat.work is not None
    if not _halt_if_told(seat) or seat.work is Episode.verify:
        seat.work(seat.episode)


def _halt_if_told(seat: _Seat) -> bool:
    if halting := seat.halted_by is not None and seat.episode.stop is None:
        seat.episode.fail("containment", TracelakeError(f"{seat.halted_by} crossed this environment's boundary"))
        seat.episode.teardown()
    return halting
