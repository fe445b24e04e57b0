"""Playing tasks outside a run."""

from collections.abc import Iterator, Sequence

from tracelake.lakehouse.lake import Lake
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.incidents import refuse_if_open
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import Assignment
from tracelake.stream.episode_record import EpisodeRecord

# An episode's time runs from when it is made.
_AT_ONCE = 16


def require_ready(lake: Lake, environment: Environment) -> None:
    environment.check_machine()
    refuse_if_open(lake, [environment.name])


def play_tasks(
    lake: Lake, context: EpisodeContext, environment: Environment, agent: Agent, task_ids: Sequence[str]
) -> Iterator[EpisodeRecord]:
    require_ready(lake, environment)
    if not context.in_memory:
        context.home.require_role("worker", "recording an episode")
    scheduler = EpisodeScheduler(context, {environment.name: environment})
    for first in range(0, len(task_ids), _AT_ONCE):
        assignments = [
            Assignment(assignment_id=f"play/{index}", environment=environment.name, task_id=task_id, seed=0)
            for index, task_id in enumerate(task_ids[first : first + _AT_ONCE], first)
        ]
        ended = scheduler.play(agent, assignments)
        # In memory, nothing else would show that the episodes were cut short.
        if context.in_memory and context.breaches:
            refuse_if_open(lake, [environment.name])
        yield from (ended[each.assignment_id].close() for each in assignments)
