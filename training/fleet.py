"""A run's side of its workers: one router for its demonstrations, its RL episodes and its evaluations."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tracelake.fleet.abandonment import abandon
from tracelake.fleet.local_workers import local_workers
from tracelake.fleet.remote_pool import Briefing, RemotePool
from tracelake.fleet.router import Router
from tracelake.ingest.lakes import open_lake
from tracelake.policy.checkpoints import prompting_hash
from tracelake.rollout.config import PlaySettings
from tracelake.stream.control_events import Assignment, EpisodeRef, PublishedPolicy, Purpose
from tracelake.stream.home import Home
from tracelake.training.run import Run


class Fleet:
    def __init__(self, run: Run, pool: RemotePool, router: Router) -> None:
        self._run, self._pool, self.router = run, pool, router

    def publish(self, purpose: Purpose, policy: PublishedPolicy | None) -> None:
        """Have it play the episodes of that purpose from now on. None is the reference solution."""
        run, config = self._run, self._run.config
        settings = PlaySettings(
            environments=config.environment,
            revisions=run.revisions,
            budget=config.budget,
            reward=config.reward,
            temperature=(config.rl if purpose == "rl" else config.evaluation).temperature,
            dtype=config.dtype,
            vllm=config.vllm,
            agent=config.agent,
            agent_command=config.agent_command,
            agent_mounts=config.agent_mounts,
            agent_version=run.program.code.version if run.program else None,
        )
        served = run.serve(policy) if policy else None
        self._pool.publish(purpose, Briefing(policy, settings, prompting_hash(served) if served else None))

    def play(
        self, purpose: Purpose, policy: PublishedPolicy | None, assignments: Sequence[Assignment], activity: str
    ) -> dict[str, EpisodeRef]:
        """As `Run.play`."""
        self.publish(purpose, policy)
        return self._run.settle(self.router, assignments, activity)


@contextmanager
def open_fleet(run: Run, *, start_workers: bool) -> Iterator[Fleet]:
    config, history = run.config, run.history
    with ExitStack() as cleanup:
        # A log's client serves one thread, and this router works while the learner trains.
        lake = open_lake(cleanup.enter_context(Home(run.lake.home.path, run.lake.home.outages)))
        pool = RemotePool(lake, run.id, history.attempts, config.budget, run.environments, run.announce)
        router = Router(lake, run.id, run.revisions, pool)
        if history.attempts > 1:
            versions = [history.latest("sft"), *history.of_stage("rl")] if history.versions else []
            router.recover({each.policy.policy_version: update for update, each in enumerate(versions)})
        pool.checks.append(run.lease.check)
        if start_workers:
            workers = local_workers(lake.home.path, config.rl.workers, config.concurrency, config.device, run.given)
            pool.checks.append(cleanup.enter_context(workers))
        with router.in_background():
            yield Fleet(run, pool, router)
        pool.wait_for_stragglers()
        # Only at the end, because a worker that was merely slow would fork the episode by going on with it.
        abandon(run.lake, run.id, pool.is_gone)


@contextmanager
def played_by_workers(run: Run) -> Iterator[None]:
    with open_fleet(run, start_workers=False) as run.fleet:
        yield
