"""Looking for broken tasks among those that a run evaluated on, with one episode for each and no model.

The reference solution must solve a task that no policy solved. Where a fix is due and a policy was credited with
one, merely reporting a fix must not succeed.
"""

from collections.abc import Iterator, Sequence

from tracelake.lakehouse.materializer.events_to_tables import catch_up
from tracelake.rollout.agents.scripted import ActionsAgent, ReferenceAgent
from tracelake.rollout.config import Budget
from tracelake.rollout.rehearsal import Rehearsal, rehearse
from tracelake.rollout.scheduler import Agent
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import Assignment, TasksChecked
from tracelake.training.run import Run

_IDLE = call("report", outcome="fixed", summary="Done.", evidence=[])
_TASKS = """SELECT task_id, bool_or(success) AS solved,
                   bool_or(expected_outcome IN ('escalate', 'no_change')) AS needs_no_fix
            FROM episodes WHERE run_id = ? AND environment = ? AND split = ? GROUP BY task_id ORDER BY task_id"""


def check_tasks(run: Run) -> None:
    config = run.config.evaluation
    if not config.check_tasks:
        return
    catch_up(run.lake)
    for environment in run.environments:
        tasks = run.lake.rows("episodes", _TASKS, run.id, environment.name, config.split)
        unsolved = [row["task_id"] for row in tasks if not row["solved"]]
        fixed = [row["task_id"] for row in tasks if row["solved"] and not row["needs_no_fix"]]
        broken = {
            each.task.id: f"the reference solution fails: {each.ending.error or each.ending.stop_reason}"
            for each in rehearsed(run, environment, ReferenceAgent(), unsolved)
            if not each.ending.success
        }
        broken |= {
            each.task.id: "it is solved by reporting a fix and doing nothing"
            for each in rehearsed(run, environment, ActionsAgent([_IDLE]), fixed)
            if each.ending.success
        }
        run.record(TasksChecked(environment=environment.name, split=config.split, checked=len(tasks), broken=broken))


def rehearsed(run: Run, environment: Environment, agent: Agent, task_ids: Sequence[str]) -> Iterator[Rehearsal]:
    """A reference need not be the shortest solution, so a tight limit on turns does not count against a task."""
    budget = run.config.budget.model_copy(update={"turns": max(run.config.budget.turns, Budget().turns)})
    context = run.pool.worker.context.changed(budget=budget)

    def episodes() -> Iterator[Rehearsal]:
        for index, task_id in enumerate(task_ids):
            named = Assignment(assignment_id=f"check-{index}", environment=environment.name, task_id=task_id, seed=0)
            yield Rehearsal(context, environment, environment.task(task_id), named, agent.player(environment))

    return rehearse(run.lake, context, agent, episodes())
