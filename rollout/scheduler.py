"""Playing many episodes at once. They share the model's batches and the log's commits, and none waits for another."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass

from tracelake.rollout.agents.base import Agent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.episode import Episode
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_task
from tracelake.stream.control_events import Assignment
from tracelake.stream.episode_events import ToolCall

Work = Callable[[Episode], None]
_IDLE_SECONDS = 0.02


@dataclass(eq=False)
class Slot:
    episode: Episode
    work: Work | None = Episode.open
    """What the environment is to do next. None while it is the agent's turn."""
    running: Future[None] | None = None


def thread_pool(environment: Environment) -> ThreadPoolExecutor:
    # More threads than cores would bring honest commands to their time limit.
    return ThreadPoolExecutor(environment.threads or os.cpu_count())


class EpisodeScheduler:
    """The episodes that it returns have ended durably, and are by assignment id."""

    def __init__(self, context: EpisodeContext, environments: Mapping[str, Environment]) -> None:
        self.context, self.environments = context, environments
        self._slots: list[Slot] = []
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._turn_seconds = 0.2

    def close(self) -> None:
        """Tear down whatever is still being played. The scheduler can be used again."""
        with ExitStack() as cleanup:
            while self._slots:
                cleanup.callback(self._slots.pop().episode.teardown)
            while self._pools:
                self._pools.popitem()[1].shutdown(cancel_futures=True)

    @property
    def playing(self) -> int:
        return len(self._slots)

    def play(self, agent: Agent, assignments: Sequence[Assignment]) -> dict[str, Episode]:
        """Play the assignments side by side, to their ends."""
        ended: dict[str, Episode] = {}
        with closing(self):
            self.start(agent, assignments)
            while self._slots:
                ended |= self.step(agent)
        return ended

    def start(self, agent: Agent, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            environment = self.environments[assignment.environment]
            task = load_task(environment, assignment.task_id)
            self._slots.append(Slot(Episode(self.context, environment, task, assignment, agent.player(environment))))

    def step(self, agent: Agent) -> dict[str, Episode]:
        """Take every episode as far as it can go in about one turn."""
        ended = self._work(agent)
        if running := [slot.running for slot in self._slots if slot.running]:
            if any(slot.work is None for slot in self._slots):
                # A short wait for the tools gives the model fewer and fuller batches.
                wait(running, timeout=0 if agent.wake else self._turn_seconds / 2)
            elif not ended:
                wait(running, timeout=_IDLE_SECONDS, return_when=FIRST_COMPLETED)
            ended |= self._work(agent)
        self._take_turns(agent)
        ended |= self._work(agent)
        if ended:
            self.context.journal.commit()
        return ended

    def _take_turns(self, agent: Agent) -> None:
        began = time.monotonic()
        for slot in self._slots:
            if slot.work is None and slot.episode.is_halted():
                _plan(slot)
        if not (slots := [slot for slot in self._slots if slot.work is None]):
            return
        for slot, action in zip(slots, agent.act([slot.episode for slot in slots]), strict=True):
            if isinstance(action, Stop):
                slot.episode.stop = slot.episode.stop or action
            elif isinstance(action, ToolCall):
                slot.episode.receive(action)
            elif action:
                slot.episode.propose(action)
            if action:
                _plan(slot)
        self._turn_seconds = time.monotonic() - began

    def _work(self, agent: Agent) -> dict[str, Episode]:
        """Run or begin all that the environments have to do, and take in what their threads have finished."""
        ended: dict[str, Episode] = {}
        while True:
            finished = [slot for slot in self._slots if slot.running and slot.running.done()]
            due = [(slot, slot.work) for slot in self._slots if slot.work and not slot.running]
            if any(work is not Episode.verify for _, work in due):
                # One commit for all, where each episode would make its own.
                self.context.journal.commit()
            for slot, work in due:
                if (environment := slot.episode.environment).threaded:
                    pool = self._pools[environment.name] = self._pools.get(environment.name) or thread_pool(environment)
                    slot.running = pool.submit(work, slot.episode)
                    slot.running.add_done_callback(lambda _: agent.wake and agent.wake())
                else:
                    work(slot.episode)
                    finished.append(slot)
            if not finished:
                return ended
            for slot in finished:
                running, slot.running = slot.running, None
                if running:
                    running.result()
                if slot.work is Episode.verify:
                    slot.episode.end()
                    ended[slot.episode.assignment.assignment_id] = slot.episode
                    agent.forget(slot.episode)
                    self._slots.remove(slot)
                else:
                    _plan(slot)


def _plan(slot: Slot) -> None:
    if slot.episode.has_call:
        slot.episode.decide()
        slot.work = Episode.execute
    else:
        slot.episode.check_limits()
        slot.work = Episode.verify if slot.episode.stop else None
