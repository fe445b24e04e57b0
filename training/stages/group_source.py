"""Fresh episodes for RL: the run's groups of tasks, and who plays them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice

from tracelake.fleet.abandonment import abandon, is_silent
from tracelake.fleet.router import Router
from tracelake.policy.model import Policy
from tracelake.replay.buffer.sampler import TaskKey
from tracelake.stream.control_events import Assignment, EpisodeRef, PublishedPolicy
from tracelake.training.fleet import open_fleet
from tracelake.training.run import Run
from tracelake.training.stages import difficulty, tasks
from tracelake.training.stages.group_queue import GroupQueue

Turns = Iterable[tuple[list[int], list[int]]]
Publish = Callable[[PublishedPolicy, Policy, Turns], None]
"""Has this version play from now on. The turns are a hint for drafting."""


class GroupSource:
    def __init__(self, run: Run, router: Router, publish: Publish) -> None:
        self._run, self.router, self.publish = run, router, publish
        last = run.history.latest("rl")
        weights, even_kinds = run.config.environment_weights, run.config.rl.even_kinds
        order = tasks.practised(
            run.environments,
            weights,
            run.seed("tasks"),
            even_kinds=even_kinds,
            tags=run.config.tags,
            skip_tags=run.config.rl.skip_tags,
        )
        numbered, left = enumerate(order), set(last.groups_carried)
        carried = {n: self._group(n, task) for n, task in islice(numbered, last.groups_drawn) if n in left}
        later = ((number, self._group(number, task)) for number, task in filter(self._is_drawn, numbered))
        self.queue = GroupQueue(router, run.config.rl, carried, last.groups_drawn, later, run.announce)

    def next_tasks(self, count: int, update: int) -> set[TaskKey]:
        return {(group[0].environment, group[0].task_id) for group in self.queue.reserve(count, update)}

    def take(self, count: int, update: int) -> dict[str, EpisodeRef]:
        settled = self.queue.take(count, update)
        self._run.check_servers()
        return settled

    def _is_drawn(self, numbered: tuple[int, tasks.Drawn]) -> bool:
        """Tasks are passed over and keep their numbers, so a number means the same task after a resume."""
        run, (number, (environment, task_id)) = self._run, numbered
        if not (focus := run.config.rl.focus):
            return True
        kind = difficulty.kind_of(environment.name, environment.task(task_id).tags)
        return difficulty.is_drawn(kind, run.history.latest("rl").headroom, focus, run.seed("focus"), number)

    def _group(self, number: int, task: tasks.Drawn) -> list[Assignment]:
        members = range(self._run.config.rl.group_size)
        return [self._run.assignment(f"rl/{number}/{member}", *task, f"rl/{number}") for member in members]


@contextmanager
def open_group_source(run: Run) -> Iterator[GroupSource]:
    config = run.config
    if not run.fleet and not config.rl.staleness:

        def play_here(published: PublishedPolicy, policy: Policy, earlier: Turns) -> None:
            run.pool.agent = run.driving(agent := run.agent(published, config.rl.temperature, policy))
            agent.generator.expect(earlier)

        yield GroupSource(run, run.router, play_here)
        close_lost_episodes(run)
        return
    with nullcontext(run.fleet) if run.fleet else open_fleet(run, start_workers=True) as fleet:
        yield GroupSource(run, fleet.router, lambda published, *_: fleet.publish("rl", published))


def close_lost_episodes(run: Run) -> None:
    """A fleet does this itself, once the run is over."""
    if not run.fleet:
        abandon(run.lake, run.id, partial(is_silent, run.lake))
