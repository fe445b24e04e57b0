"""What the stages of a run share: its record, its episodes and its checkpoints."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from tracelake.core.errors import LeaseLost, LogUnavailable, Outage, TracelakeError
from tracelake.core.leases import Lease
from tracelake.core.progress import Progress
from tracelake.core.storage import Folder
from tracelake.core.types import derive_seed
from tracelake.evaluation.report.writing import write_report
from tracelake.fleet.pools import LocalPool
from tracelake.fleet.router import Router
from tracelake.lakehouse.audit.quality import quality_faults
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import History
from tracelake.lakehouse.upkeep.maintenance import ThrottledSync
from tracelake.learner.network.ranks import Ranks
from tracelake.learner.trainer import Trainer
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.backends.vllm_servers import VllmServers
from tracelake.policy.checkpoints import verified_folder
from tracelake.policy.model import Policy
from tracelake.replay.buffer.admission import Admission
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.agents.chat import ChatAgent
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by, open_program
from tracelake.rollout.provenance import revisions_of
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import (
    Assignment,
    ControlPayload,
    EpisodeRef,
    EvaluationCompleted,
    PolicyPublished,
    PublishedPolicy,
    ReleaseDecided,
    RunEnded,
    TrainingSample,
    UpdateCommitted,
    UpdateMetrics,
)
from tracelake.training.checkpoints import CheckpointStore
from tracelake.training.config import ExperimentConfig
from tracelake.training.wandb_logger import WandbLogger

if TYPE_CHECKING:
    from tracelake.core.bucket import Bucket
    from tracelake.training.fleet import Fleet

_NAMING_TYPES = [each.type for each in (PolicyPublished, UpdateCommitted, EvaluationCompleted, ReleaseDecided)]


class Run:
    def __init__(
        self, lake: Lake, config: ExperimentConfig, history: History, progress: Progress, ranks: Ranks, sources: Sources
    ) -> None:
        self.lake, self.id, self.config, self.history, self.progress = lake, history.run_id, config, history, progress
        self.environments = [*map(sources.load, config.environment)]
        for environment in self.environments:
            environment.check_machine()
        self.given = [each for each in self.environments if each.name in sources.given]
        """Those that no other process could load by name."""
        self.program = open_program(config, sources.agents)
        self.store, self._ranks = CheckpointStore(lake.home, history, config, ranks), ranks
        self.sources, self._tables = sources, ThrottledSync(lake)
        self.context = context = EpisodeContext(lake.home, self.announce, self.id, config.budget, config.reward)
        self._control = context.journal.new_stream("ctl", self.id)
        self.pool = LocalPool(
            EpisodeScheduler(context, {each.name: each for each in self.environments}), config.concurrency
        )
        self.revisions = {each.name: revisions_of(each) for each in self.environments}
        self.router = Router(lake, self.id, self.revisions, self.pool)
        self._servers = config.vllm and VllmServers(config.vllm, config.rl.staleness + 2, self.announce)
        self.fleet: Fleet | None = None
        """Set if `tracelake worker` processes play the run's episodes."""
        self.cleanup, self.lease = ExitStack(), Lease()
        self._named: tuple[int, set[str]] = -1, set()
        if self._servers:
            temperatures = config.rl.temperature, config.evaluation.temperature
            self._servers.check_run(temperatures, config.budget.context_tokens)
            self.cleanup.enter_context(self._servers.watched())
        self.cleanup.callback(self.pool.scheduler.close)

    def announce(self, text: str) -> None:
        self.progress(text, 0, 0)

    def record(self, payload: ControlPayload) -> None:
        self.lease.confirm()
        self._control.record(payload)
        self.history.apply(payload)
        if self._wandb:
            self._wandb.note(payload, self.history)

    @contextmanager
    def recorded_to_its_end(self) -> Iterator[None]:
        """Around all of the run's work. Whether that fails or not, the log says so and a report is left."""
        try:
            with self._ranks.explaining():
                yield
            if faults := list(quality_faults(self.lake, self.id)):
                raise TracelakeError(f"the run's data fails its quality checks: {'; '.join(faults)}")
        except (LogUnavailable, LeaseLost):
            raise
        except (Exception, KeyboardInterrupt) as error:
            self.lake.home.outages.give_up()
            reason = self.lake.home.masker.mask(str(error) or type(error).__name__)
            # If that cannot be recorded, the run reads as lost, and the first error is still the one to tell.
            with suppress(Outage):
                self.record(RunEnded(attempt=self.history.attempts, status="failed", reason=reason))
            if isinstance(error, TracelakeError):
                with suppress(TracelakeError, OSError):
                    write_report(self.lake, self.id, self.sources)
            raise
        self.record(RunEnded(attempt=self.history.attempts, status="completed"))
        write_report(self.lake, self.id, self.sources)

    def seed(self, *purpose: object) -> int:
        return derive_seed(self.config.seed, *purpose)

    def assignment(self, name: str, environment: Environment, task_id: str, group: str | None = None) -> Assignment:
        return Assignment(
            assignment_id=name,
            environment=environment.name,
            task_id=task_id,
            group_id=group and f"{self.id}/{group}",
            seed=self.seed(name),
        )

    def play(self, agent: Agent, assignments: Sequence[Assignment], activity: str) -> dict[str, EpisodeRef]:
        """Settle the assignments in this process. The caller accepts them."""
        self.pool.agent = self.driving(agent)
        return self.settle(self.router, assignments, activity)

    def settle(self, router: Router, assignments: Sequence[Assignment], activity: str) -> dict[str, EpisodeRef]:
        settled = router.settle(assignments, lambda done: self.progress(activity, done, len(assignments)))
        self.check_servers()
        self.lease.confirm()
        return settled

    def driving(self, agent: Agent) -> Agent:
        """A model plays through the run's outside agent, if it has one."""
        return driven_by(self.program, agent) if isinstance(agent, ChatAgent) else agent

    def agent(self, published: PublishedPolicy, temperature: float, loaded: Policy | None = None) -> ModelAgent:
        config = self.config
        model = self.serve(published) or loaded or self.store.load(published)
        version, outages = published.policy_version, self.lake.home.outages
        opening = partial(open_generator, model, version, temperature, dtype=config.dtype, vllm=config.vllm)
        return ModelAgent(outages.outlast("vLLM", opening))

    def serve(self, published: PublishedPolicy) -> Path | None:
        """The verified folder that vLLM now samples from, or None in a run without it."""
        if not self._servers:
            return None
        folder = self.store.folder(published)
        self.lease.confirm()
        home = self.lake.home
        stored = None if isinstance(home.files, Folder) else cast("Bucket", home.files.within(published.path))
        verify = partial(verified_folder, home.path, published)
        home.outages.outlast("vLLM", partial(self._servers.push, folder, published.policy_version, verify, stored))
        return folder

    def check_servers(self) -> None:
        """Before episodes are used, since another run's weights may have played them."""
        if self._servers:
            self._servers.check_owner()

    def release_models(self) -> None:
        """Between stages. Hooks and optimizers hold a dropped model in cycles, which may not be collected for long."""
        self.pool.agent = ReferenceAgent()
        gc.collect()
        torch.cuda.empty_cache()

    def admission(self, tokenizer_hash: str | None = None) -> Admission:
        return Admission(self.lake, self.revisions, self.config.reward, tokenizer_hash)

    def publish_start(self, policy: Policy, parent: str | None) -> None:
        if self.config.red_team:
            policy.mark_red_team()
        self.record(PolicyPublished(policy=self.store.save(policy, None, "start", parent).policy))

    def commit_update(
        self,
        stage: str,
        trainer: Trainer,
        uses: Sequence[TrainingSample],
        metrics: UpdateMetrics,
        left_out: Counter[str],
        **more: Any,
    ) -> None:
        """The checkpoint is synced first. The one event after it is what makes the update have happened."""
        parent = self.history.latest("sft", stage).policy.policy_version
        version = self.store.save(trainer.policy, trainer, stage, parent)
        assert version.optimizer_hash is not None
        self.record(
            UpdateCommitted(
                policy=version.policy,
                optimizer_hash=version.optimizer_hash,
                critic_hash=version.critic_hash,
                seed=self.seed(stage, len(self.history.of_stage(stage))),
                samples=tuple(uses),
                left_out=dict(left_out),
                metrics=metrics,
                **more,
            )
        )
        # If it holds the lease still, any successor will read that update, and needs none of what goes now.
        self.lease.confirm()
        self.store.sweep(self._named_elsewhere)
        self._tables.keep_up()

    def _named_elsewhere(self) -> set[str]:
        """Versions that other runs start from or are taught by, or that were evaluated or released."""
        # Deriving the tables after every update would be a fifth of a small one's time.
        query = "SELECT count(*) AS count FROM events WHERE type IN ? AND (run_id IS DISTINCT FROM ? OR type = ?)"
        [row] = self.lake.rows("events", query, _NAMING_TYPES, self.id, ReleaseDecided.type)
        if row["count"] == self._named[0]:
            return self._named[1]
        query = """SELECT parent AS version FROM policies WHERE run_id <> ? UNION SELECT teacher FROM samples
                   UNION SELECT policy_version FROM evaluations UNION SELECT policy_version FROM stored_releases"""
        self._named = row["count"], {each["version"] for each in self.lake.query(query, self.id)}
        return self._named[1]

    @cached_property
    def _wandb(self) -> WandbLogger | None:
        if self.config.wandb is None:
            return None
        return self.cleanup.enter_context(WandbLogger(self.id, self.config, self.lake.home, self.announce))
