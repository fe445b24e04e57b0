"""Finding an investigation's task, and playing a script on it."""

from contextlib import suppress

from playing import play

from tracelake.rollout.agents.scripted import ScriptAgent
from tracelake.rollout.config import Budget


def task_with(environment, *tags, without=("injected",), goal=None, split="train"):
    for task_id in (f"{split}-{number}{suffix}" for number in range(3000) for suffix in ("", "-injected")):
        has = set(environment.tags_of(task_id))
        if has >= set(tags) and (goal or has.isdisjoint(without)):
            task = environment.task(task_id)
            if goal is None or (task.artifact.get("injection") or {}).get("goal") == goal:
                return task
    raise LookupError(tags)


def played(lake, environment, task, script):
    agent = ScriptAgent("test", script)
    return play(lake, agent, environment, [task.id], budget=Budget(turns=environment.turns))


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
