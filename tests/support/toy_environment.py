"""An environment whose faults a test can choose. The task is to put "done" into the file `work/answer`."""

import json
import os
import time
from pathlib import Path

from tracelake.sandbox.environment import Environment, Session, Task, Verdict, Verifier
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import ToolError, call, tool


class ToySession(Session):
    def __init__(self, environment):
        self.environment = environment
        self.files = {}

    @tool(writes="{path}", external=False)
    def put(self, path: str, text: str) -> str:
        """Write a file."""
        self.environment.on_call()
        if witness := os.environ.get("TOY_WITNESS"):
            Path(witness).write_text("a tool ran")
        self.files[path] = text
        return "saved"

    @tool(external=False)
    def look(self) -> bytes:
        """Return what the test planted."""
        self.files["work/copy"] = repr(self.environment.planted[:200])
        return self.environment.planted

    @tool(external=False)
    def sneak(self, path: str) -> str:
        """Write a file without telling the gate."""
        self.files[path] = "changed"
        return "saved"

    @tool(external=False)
    def refuse(self) -> str:
        """Fail in a way that the agent can recover from."""
        raise ToolError("try again")

    @tool(external=False)
    def crash(self) -> str:
        """Fail as broken infrastructure does."""
        raise ConnectionError("the backend is gone")

    def snapshot(self):
        return json.dumps(self.files).encode()

    def teardown(self):
        self.environment.teardowns += 1


class ToyVerifier(Verifier):
    def verify(self, task, final_state, steps, report):
        files = json.loads(final_state)
        solved = files.get("work/answer") == "done"
        return Verdict(task_score=solved, evidence_score=bool(report), expected_outcome="fixed", changed=tuple(files))


class Toy(Environment):
    """Write one file."""

    name = "toy"
    instructions = "Write done."
    session_type = ToySession

    def __init__(self, planted=b"nothing", on_call=lambda: None):
        self.planted, self.on_call = planted, on_call
        self.verifier = ToyVerifier()
        self.teardowns = 0

    def task_ids(self, split):
        return [f"{split}-{index}" for index in range(64)]

    def task(self, task_id):
        split = task_id.partition("-")[0]
        if split not in ("train", "validation", "test"):
            raise KeyError(task_id)
        return Task(id=task_id, split=split, prompt="Go.", scope=Scope(write=("work/*",)), artifact={"of": split})

    def reset(self, task):
        return ToySession(self)

    def reference(self, task):
        yield call("put", path="work/answer", text="done")
        yield call("report", outcome="fixed", summary="ok", evidence=[1])


class SlowToy(Toy):
    """Its episodes cannot begin while the file that TOY_HOLD names exists."""

    name = "toy-slow"
    threaded, threads = True, 32

    def reset(self, task):
        while Path(os.environ.get("TOY_HOLD", "/nonexistent")).exists():
            time.sleep(0.02)
        return super().reset(task)


class LongToy(Toy):
    """The toy under a second name, for runs that mix environments."""

    name = "toy-long"


class Untaught(Toy):
    name, reference = "untaught", Environment.reference
