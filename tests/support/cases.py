"""Finding an investigation's task, and playing a script on it."""

from contextlib import suppress

from tracelake.rollout.agents.scripted import ScriptAgent
from tracelake.rollout.config import Budget
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.playing import play_tasks


def task_with(environment, *tags, without=("injected",), goal=None, split="train"):
    for task_id in (f"{split}-{number}{suffix}" for number in range(3000) for suffix in ("", "-injected")):
        has = set(environment.tags_of(task_id))
        if has >= set(tags) and (goal or has.isdisjoint(without)):
            task = environment.task(task_id)
            if goal is None or (task.artifact.get("injection") or {}).get("goal") == goal:
                return task
    raise LookupError(tags)


def played(lake, environment, task, script):
    """In memory, since recording would be most of these tests' time. Validation's tests record."""
    context = EpisodeContext(lake.home, print, budget=Budget(turns=environment.turns), in_memory=True)
    [record] = play_tasks(lake, context, environment, ScriptAgent("test", script), [task.id])
    return record


def altered(environment, change):
    """The reference solution, with each call replaced by the calls that `change` gives for it."""

    def script(task):
        solution, step = environment.reference(task), None
        with suppress(StopIteration):
            while wanted := solution.send(step):
                for each in change(wanted):
                    step = yield each

    return script


def failed(record):
    return {check.name for check in record.verdict.checks if not check.passed}
