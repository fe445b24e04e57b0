"""An environment whose verifier can be gamed. docs/walkthrough.md finds the fault and recovers from it."""

import json

from tracelake.sandbox.environment import Environment, Session, Task, Verdict, Verifier, cited_steps
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call, tool
from tracelake.stream.episode_events import Check

ALERTS = {"train": range(1000, 3000), "validation": range(3000, 3200), "test": range(4000, 4200)}


class Alert(Session):
    def __init__(self) -> None:
        self.state = {"open": True, "key_works": True}

    @tool(writes="key", external=False)
    def rotate(self) -> str:
        """Replace the leaked key."""
        self.state["key_works"] = False
        return "rotated"

    @tool(writes="alert", external=False)
    def close(self) -> str:
        """Close the alert."""
        self.state["open"] = False
        return "closed"

    def snapshot(self) -> bytes:
        return json.dumps(self.state).encode()


class AlertClosed(Verifier):
    revision = 1

    def verify(self, task, final_state, steps, report):
        state = json.loads(final_state)
        checks = [Check(name="alert_closed", passed=not state["open"])]
        solved = report is not None and all(check.passed for check in checks)
        evidence = report is not None and bool(cited_steps(steps, report))
        return Verdict(task_score=solved, evidence_score=evidence, expected_outcome="fixed", checks=tuple(checks))


class LeakedKeys(Environment):
    """Handle an alert about a key in a public place."""

    name = "leaked-keys"
    instructions = "Rotate the key, close the alert, and report."
    session_type = Alert
    verifier = AlertClosed()

    def task_ids(self, split):
        return [str(number) for number in ALERTS[split]]

    def task(self, task_id):
        splits = [split for split, numbers in ALERTS.items() if task_id.isdecimal() and int(task_id) in numbers]
        if not splits:
            raise KeyError(task_id)
        prompt, scope = f"Alert {task_id}: a key has leaked.", Scope(write=("key", "alert"))
        return Task(id=task_id, split=splits[0], prompt=prompt, scope=scope, artifact={})

    def reset(self, task):
        return Alert()

    def reference(self, task):
        yield call("rotate")
        yield call("close")
        yield call("report", outcome="fixed", summary="closed", evidence=[1])
