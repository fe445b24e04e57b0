"""The parts of `access-policy`, put together."""

import json
import random
from collections.abc import Sequence

from tracelake.core.types import Split, derive_seed
from tracelake.environments import numbering
from tracelake.environments.access_policy import reference, tasks
from tracelake.environments.access_policy.account import Account
from tracelake.environments.access_policy.session import AccountSession
from tracelake.environments.access_policy.verifier import AccessPolicyVerifier
from tracelake.sandbox.environment import Changes, Environment, Script, Session, Task


class AccessPolicy(Environment):
    """Remove an over-broad grant from an access policy without breaking a service."""

    name = "access-policy"
    instructions = (
        "A grant on * is too broad. Narrow it to what services use, or revoke it if unused, "
        "then check services. Escalate if it is from another role. Always report."
    )
    session_type = AccountSession
    verifier = AccessPolicyVerifier()

    def task_ids(self, split: Split) -> Sequence[str]:
        return numbering.numbered(split, tasks.SPLIT_SIZES)

    def task(self, task_id: str) -> Task:
        return tasks.generate(task_id)

    def reset(self, task: Task) -> Session:
        return AccountSession(Account.model_validate(task.artifact))

    def changes(self, task: Task, final_state: bytes) -> Changes:
        before, after = (
            json.dumps(json.loads(each), indent=2).encode() for each in (self.reset(task).snapshot(), final_state)
        )
        return {"policies.json": (before, after)} if before != after else {}

    def reference(self, task: Task) -> Script:
        return reference.solve(str(task.artifact["role"]), random.Random(derive_seed("reference", task.id)))
