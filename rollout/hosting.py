"""Making episodes of one environment for someone else to drive."""

import threading
from itertools import count

from tracelake.core.errors import BadInput
from tracelake.core.files import validated
from tracelake.lakehouse.lake import Lake
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.episode import Episode
from tracelake.rollout.incidents import IncidentWatch
from tracelake.rollout.provenance import Player
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_task
from tracelake.stream.control_events import Assignment
from tracelake.stream.event import is_identifier


class Host:
    """Threads may share it."""

    def __init__(self, lake: Lake, context: EpisodeContext, environment: Environment) -> None:
        environment.check_machine()
        context.home.require_role("worker", "recording an episode")
        self.environment, self._context, self._lock = environment, context, threading.Lock()
        self._incidents = IncidentWatch(lake, [environment.name])
        self.next_number = count().__next__

    def episode(self, task_id: str, policy: str, seed: int = 0) -> Episode:
        """It is not open yet. It is recorded under the version `policy`."""
        environment = self.environment
        if not is_identifier(policy):
            raise BadInput(f"policy: {policy!r} must be up to 200 letters, digits and _ . : / @ + -")
        wanted = {"assignment_id": "play/0", "environment": environment.name, "task_id": task_id, "seed": seed}
        assignment = validated(Assignment, wanted, "play")
        with self._lock:
            self._incidents.refuse_if_open(even_without_news=environment.name in self._context.breaches)
            # No incident is open on it now, so an earlier breach stops nothing more.
            self._context.breaches.pop(environment.name, None)
            task = load_task(environment, task_id)
            return Episode(self._context, environment, task, assignment, Player("driver", policy))
