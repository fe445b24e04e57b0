"""Playing episodes outside a run, and reading them back from the lake."""

from collections.abc import Sequence

from tracelake.core.errors import TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.incidents import refuse_if_open
from tracelake.rollout.scheduler import Agent, EpisodeScheduler
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import Assignment
from tracelake.stream.episode_record import EpisodeRecord


def play_tasks(
    lake: Lake, context: EpisodeContext, environment: Environment, agent: Agent, task_ids: Sequence[str]
) -> list[EpisodeRecord]:
    environment.check_machine()
    refuse_if_open(lake, [environment.name])
    assignments = [
        Assignment(assignment_id=f"play/{index}", environment=environment.name, task_id=task_id, seed=0)
        for index, task_id in enumerate(task_ids)
    ]
    ended = EpisodeScheduler(context, {environment.name: environment}).play(agent, assignments)
    episode_ids = [ended[each.assignment_id].episode_id for each in assignments]
    ingest(lake, lake.home.log)
    records = lake.records(episode_ids)
    if len(records) < len(episode_ids):
        raise TracelakeError(
            f"{episode_ids[0]} was recorded, but trust.toml does not trust this home's key as a worker"
        )
    return [records[episode_id] for episode_id in episode_ids]
