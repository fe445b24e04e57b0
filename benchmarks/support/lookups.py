"""An environment that costs nothing, or only waits: the agent looks up random keys until its turns run out."""

import itertools
import math
import random
import time

import lookup_text

from tracelake.sandbox.environment import Environment, Session, Task, Verdict, Verifier
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call, tool

MEDIAN_TOOL_SECONDS, TOOL_SIGMA = 0.25, 1.0


class LookupSession(Session):
    def __init__(self, waits: bool) -> None:
        self.waits = waits

    @tool(reads="records/{key}", external=False)
    def look(self, key: str) -> str:
        """Look a record up."""
        if self.waits:
            time.sleep(random.Random(key).lognormvariate(math.log(MEDIAN_TOOL_SECONDS), TOOL_SIGMA))
        return lookup_text.record(key)

    def snapshot(self) -> bytes:
        return b""


class Noise(Verifier):
    def verify(self, task, final_state, steps, report):
        keys = "".join(step.observation for step in steps)
        return Verdict(task_score=1, evidence_score=lookup_text.reward(keys))


class Lookups(Environment):
    """Look up random keys."""

    name = "lookups"
    instructions = lookup_text.INSTRUCTIONS
    session_type = LookupSession
    verifier = Noise()

    def task_ids(self, split):
        return [f"{split}-{index}" for index in range(1000)]

    def task(self, task_id):
        split = task_id.partition("-")[0]
        return Task(id=task_id, split=split, prompt=self.prompt(task_id), scope=Scope(read=("records/*",)), artifact={})

    def prompt(self, task_id):
        return lookup_text.prompt(task_id)

    def reset(self, task):
        return LookupSession(waits=self.threaded)

    def reference(self, task):
        for turn in itertools.count():
            yield call("look", key=lookup_text.digits(f"{task.id}/{turn}", lookup_text.KEY_DIGITS))


class SlowLookups(Lookups):
    """The same, with log-normal tool times."""

    name = "slow-lookups"
    threaded, threads = True, 1024
