"""`collect`: a teacher's episodes on training tasks, for SFT to imitate."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from tracelake.core.errors import BadInput
from tracelake.core.progress import Progress
from tracelake.core.types import derive_seed
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.incidents import IncidentWatch
from tracelake.rollout.provenance import revisions_of
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import Assignment
from tracelake.training.config import ExperimentConfig
from tracelake.training.stages.tasks import tagged

# A wrong key or address fails every episode alike.
_MAX_FAILURES_IN_A_ROW = 16
_PLAYED = """
    SELECT assignment_id, reward, success, withdrawn, revisions, prompt_tokens, completion_tokens
    FROM episodes LEFT JOIN (
        SELECT episode_id, sum(prompt_tokens)::BIGINT AS prompt_tokens,
               sum(completion_tokens)::BIGINT AS completion_tokens
        FROM turns GROUP BY episode_id
    ) USING (episode_id)
    WHERE dataset = ? AND environment = ? AND versions.policy = ? AND agent_version IS NOT DISTINCT FROM ?"""


@dataclass(frozen=True)
class Collected:
    """Of this teacher in this dataset and environment, with what earlier calls played."""

    episodes: int
    verified: int
    prompt_tokens: int
    completion_tokens: int
    played: int
    """By this call."""
    missing: int
    error: str | None
    """Of the last episode that failed."""
    where: str
    """For `sft.where`."""


@dataclass
class Collection:
    lake: Lake
    context: EpisodeContext
    config: ExperimentConfig
    environment: Environment
    teacher: Agent

    def collect(self, progress: Progress) -> Collected:
        """Each task and attempt is played until it has a graded episode, whichever call plays it."""
        name, config = self.environment.name, self.config.evaluation
        if len(task_ids := tagged(self.environment, "train", self.config.tags)) < config.tasks:
            raise BadInput(f"--tasks {config.tasks}: {name} has {len(task_ids)} train tasks")
        wanted = {
            f"collect/{task}/{attempt}": task for task in task_ids[: config.tasks] for attempt in range(config.attempts)
        }
        done = {row["assignment_id"] for row in self._graded(self._rows())}
        due = [
            Assignment(assignment_id=each, environment=name, task_id=task, seed=derive_seed(self.config.seed, each))
            for each, task in wanted.items()
            if each not in done
        ]
        played, error = self._play(due, progress)
        graded, dataset = self._graded(rows := self._rows()), str(self.context.dataset).replace("'", "''")
        return Collected(
            episodes=len(graded),
            verified=sum(bool(row["success"]) for row in graded),
            prompt_tokens=sum(row["prompt_tokens"] or 0 for row in rows),
            completion_tokens=sum(row["completion_tokens"] or 0 for row in rows),
            played=played,
            missing=len(wanted.keys() - {row["assignment_id"] for row in graded}),
            error=error,
            where=f"dataset = '{dataset}' AND success",
        )

    def _play(self, due: Sequence[Assignment], progress: Progress) -> tuple[int, str | None]:
        incidents, waiting = IncidentWatch(self.lake, [self.environment.name]), iter(due)
        played = failures = tokens = 0
        error = None
        with closing(EpisodeScheduler(self.context, {self.environment.name: self.environment})) as scheduler:
            while True:
                room = self.config.concurrency - scheduler.playing if failures < _MAX_FAILURES_IN_A_ROW else 0
                if chosen := list(islice(waiting, room)):
                    incidents.refuse_if_open()
                    scheduler.start(self.teacher, chosen)
                if not scheduler.playing:
                    incidents.refuse_if_open()
                    return played, error
                for episode in scheduler.step(self.teacher).values():
                    record, played = episode.close(), played + 1
                    failures, error = failures + 1 if record.ended.reward is None else 0, record.ended.error or error
                    tokens += sum(
                        (each.action.prompt_tokens or 0) + (each.action.completion_tokens or 0) for each in record.turns
                    )
                    progress("collecting", played, len(due), f"{tokens:,} tokens")

    def _rows(self) -> list[Row]:
        player = self.teacher.player(self.environment)
        return self.lake.query(
            _PLAYED, self.context.dataset, self.environment.name, player.version, player.agent and player.agent.version
        )

    def _graded(self, rows: list[Row]) -> list[Row]:
        current = vars(revisions_of(self.environment))
        return [
            row for row in rows if row["reward"] is not None and not row["withdrawn"] and row["revisions"] == current
        ]
