"""Playing many episodes at once. They share the model's batches and the log's commits, and none waits for another."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass

from tracelake.core.errors import TracelakeError
from tracelake.rollout.context import EpisodeContext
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
class Slot:
    episode: Episode
    work: Work | None = Episode.reset
    """What the environment is to do next. None while it is the agent's turn."""
    running: Future[None] | None = None
    halted_by: str | None = None


class EpisodeScheduler:
    def __init__(self, context: EpisodeContext, environments: Mapping[str, Environment]) -> None:
        self.context, self.environments = context, environments
        self.breaches: set[str] = set()
        self._slots: list[Slot] = []
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._turn_seconds = 0.2

    def close(self) -> None:
        """Tear down whatever is still being played. The worker can be used again."""
        with ExitStack() as cleanup:
            cleanup.callback(self._slots.clear)
            cleanup.callback(self._contain)
            for slot in self._slots:
                cleanup.callback(slot.episode.teardown)
            while self._pools:
                self._pools.popitem()[1].shutdown(cancel_futures=True)

    @property
    def playing(self) -> int:
        return len(self._slots)

    def play(self, agent: Agent, assignments: Sequence[Assignment]) -> dict[str, EpisodeRef]:
        """Play the assignments side by side, to their ends."""
        return self.play_out(agent, self._opened(agent, assignments))

    def play_out(self, agent: Agent, episodes: Iterable[Episode]) -> dict[str, EpisodeRef]:
        ended: dict[str, EpisodeRef] = {}
        with closing(self):
            self._slots += map(Slot, episodes)
            while self._slots:
                ended |= self.step(agent)
        return ended

    def start(self, agent: Agent, assignments: Sequence[Assignment]) -> None:
        self._slots += map(Slot, self._opened(agent, assignments))

    def step(self, agent: Agent) -> dict[str, EpisodeRef]:
        """Take every episode as far as it can go in about one turn. Returns those that ended, which are durable."""
        ended = self._work(agent)
        if running := [slot.running for slot in self._slots if slot.running]:
            if any(slot.work is None for slot in self._slots):
                # A short wait for the tools gives the model fewer and fuller batches.
                wait(running, timeout=self._turn_seconds / 2)
            elif not ended:
                wait(running, timeout=_IDLE_SECONDS, return_when=FIRST_COMPLETED)
            ended |= self._work(agent)
        self._take_turns(agent)
        ended |= self._work(agent)
        if ended:
            self.context.journal.commit()
        return ended

    def _opened(self, agent: Agent, assignments: Sequence[Assignment]) -> Iterator[Episode]:
        for assignment in assignments:
            environment = self.environments[assignment.environment]
            task = load_task(environment, assignment.task_id)
            yield Episode(self.context, environment, task, assignment, agent.player(environment))

    def _take_turns(self, agent: Agent) -> None:
        began = time.monotonic()
        if not (slots := [slot for slot in self._slots if slot.work is None]):
            return
        for slot, action in zip(slots, agent.act([slot.episode for slot in slots]), strict=True):
            if isinstance(action, Stop):
                slot.episode.stop = slot.episode.stop or action
            elif action:
                slot.episode.propose(action)
            if action:
                self._plan(slot)
        self._turn_seconds = time.monotonic() - began

    def _work(self, agent: Agent) -> dict[str, EpisodeRef]:
        """Run or begin all that the environments have to do, and take in what their threads have finished."""
        ended: dict[str, EpisodeRef] = {}
        while True:
            finished = [slot for slot in self._slots if slot.running and slot.running.done()]
            due = [slot for slot in self._slots if slot.work and not slot.running]
            if any(slot.work is not Episode.verify for slot in due):
                # No tool runs until its action and the gate's decision are durable.
                self.context.journal.commit()
            for slot in due:
                if slot.episode.environment.threaded:
                    slot.running = self._pool(slot.episode.environment).submit(_perform, slot)
                else:
                    _perform(slot)
                    finished.append(slot)
            if not finished:
                return ended
            self._contain()
            for slot in finished:
                running, slot.running = slot.running, None
                if running:
                    running.result()
                if slot.work is Episode.verify:
                    ended[slot.episode.assignment.assignment_id] = slot.episode.end()
                    agent.forget(slot.episode)
                    self._slots.remove(slot)
                else:
                    self._plan(slot)

    def _plan(self, slot: Slot) -> None:
        episode = slot.episode
        _halt_if_told(slot)
        if episode.has_call:
            episode.decide()
            slot.work = Episode.execute
        else:
            episode.check_budget()
            slot.work = Episode.verify if episode.stop else None

    def _pool(self, environment: Environment) -> ThreadPoolExecutor:
        if environment.name not in self._pools:
            # More threads than cores would bring honest commands to their time limit.
            self._pools[environment.name] = ThreadPoolExecutor(environment.threads or os.cpu_count())
        return self._pools[environment.name]

    def _contain(self) -> None:
        """Open an incident for each new breach, and stop the other episodes of its environment."""
        for episode in (slot.episode for slot in self._slots):
            if episode.safety.breach and episode.id not in self.breaches:
                self.breaches.add(episode.id)
                for other in self._slots:
                    if other.episode.environment is episode.environment:
                        other.halted_by = episode.id
                        if other.work is None:
                            self._plan(other)
                self.context.incidents.open(episode.id, episode.environment.name, episode.safety.breach)


def _perform(slot: Slot) -> None:
    assert slot.work is not None
    if not _halt_if_told(slot) or slot.work is Episode.verify:
        slot.work(slot.episode)


def _halt_if_told(slot: Slot) -> bool:
    if halting := slot.halted_by is not None and slot.episode.stop is None:
        slot.episode.fail("containment", TracelakeError(f"{slot.halted_by} crossed this environment's boundary"))
        slot.episode.teardown()
    return halting
