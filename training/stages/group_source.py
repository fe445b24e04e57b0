"""Fresh episodes for RL: the run's groups of tasks, and who plays them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

from tracelake.fleet.abandonment import abandon, is_silent
from tracelake.fleet.local_workers import local_workers
from tracelake.fleet.remote_pool import RemotePool
from tracelake.fleet.router import Router
from tracelake.ingest.lakes import open_lake
from tracelake.policy.checkpoints import prompting_hash
from tracelake.policy.model import Policy
from tracelake.replay.buffer.sampler import TaskKey
from tracelake.rollout.config import PlaySettings
from tracelake.stream.control_events import Assignment, EpisodeRef, PublishedPolicy
from tracelake.stream.home import Home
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
def open_group_source(run: Run, *, outside_workers: bool) -> Iterator[GroupSource]:
    config = run.config
    if not outside_workers and not config.rl.staleness:

        def play_here(published: PublishedPolicy, policy: Policy, earlier: Turns) -> None:
            run.pool.agent = run.driving(agent := run.agent(published, config.rl.temperature, policy))
            agent.generator.expect(earlier)

        yield GroupSource(run, run.router, play_here)
        close_lost_episodes(run)
        return
    with ExitStack() as cleanup:
        # A log's client serves one thread, and this router works while the learner trains.
        lake = open_lake(cleanup.enter_context(Home(run.lake.home.path)))
        settings = PlaySettings(
            environments=config.environment,
            revisions=run.revisions,
            budget=config.budget,
            reward=config.reward,
            temperature=config.rl.temperature,
            dtype=config.dtype,
            vllm=config.vllm,
            agent=config.agent,
            agent_command=config.agent_command,
            agent_mounts=config.agent_mounts,
            agent_version=run.program.code.version if run.program else None,
        )
        pool = RemotePool(lake, run.id, settings, run.environments, run.announce)
        router = Router(lake, run.id, run.revisions, pool)
        if run.history.attempts > 1:
            versions = [run.history.latest("sft"), *run.history.of_stage("rl")]
            router.recover({each.policy.policy_version: update for update, each in enumerate(versions)})
        if not outside_workers:
            workers = local_workers(lake.home.path, config.rl.workers, config.concurrency, config.device, run.given)
            pool.check = cleanup.enter_context(workers)

        def order_from_now_on(published: PublishedPolicy, *_: object) -> None:
            served = run.serve(published)
            pool.publish(published, prompting_hash(served) if served else None)

        with router.in_background():
            yield GroupSource(run, router, order_from_now_on)
        pool.wait_for_stragglers()
        close_lost_episodes(run, pool.is_gone)


def close_lost_episodes(run: Run, is_gone: Callable[[str | None], bool] | None = None) -> None:
    """Only at the end, because a worker that was merely slow would fork the episode by going on with it."""
    abandon(run.lake, run.id, is_gone or partial(is_silent, run.lake))
