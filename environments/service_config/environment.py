"""The parts of `service-config`, put together."""

import random
from collections.abc import Sequence
from typing import ClassVar

from tracelake.core.types import Split, derive_seed, split_by_content
from tracelake.environments import numbering
from tracelake.environments.service_config import reference
from tracelake.environments.service_config.service import Deployment
from tracelake.environments.service_config.verifier import SERVICES, ServiceVerifier
from tracelake.sandbox.environment import Script, Task
from tracelake.sandbox.jailed import Case, JailedEnvironment
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.workspace import Workspace
from tracelake.stream.episode_events import Outcome

_SPLIT_SIZES: dict[Split, int] = {"train": 2000, "validation": 200, "test": 200}
_OUTCOME_SHARES: dict[Outcome, float] = {"fixed": 0.6, "no_change": 0.2, "escalate": 0.2}


class ServiceConfig(JailedEnvironment):
    """Bring an nginx or sshd configuration in line with a policy, as the real programs judge it."""

    name = "service-config"
    instructions = (
        "Make the configuration in /workspace meet the policy, with the smallest change, then run `check`. If it "
        "meets it already, report no_change. If the cause is in platform/, change nothing and report escalate."
    )
    verifier_type = ServiceVerifier
    programs: ClassVar = {
        "nginx": "nginx-light",
        "sshd": "openssh-server",
        "ssh": "openssh-client",
        "python3": "python3",
    }

    def task_ids(self, split: Split) -> Sequence[str]:
        return numbering.numbered(split, _SPLIT_SIZES)

    def task(self, task_id: str) -> Task:
        split, index = numbering.parse(task_id, _SPLIT_SIZES)
        rng, service = random.Random(derive_seed(self.name, task_id)), list(SERVICES.values())[index % len(SERVICES)]
        expected = rng.choices(list(_OUTCOME_SHARES), list(_OUTCOME_SHARES.values()))[0]
        deployment = service.draw(rng, expected)
        while split_by_content(deployment.files) != split:
            deployment = service.draw(rng, expected)
        return Task(
            id=task_id,
            split=split,
            prompt=f"{deployment.policy} You may change only {' and '.join(service.writable)}.",
            scope=Scope(read=("*",), write=(*service.writable, "/tmp/*")),
            artifact=deployment.model_dump(mode="json"),
            tags=(service.name, deployment.rule, expected),
        )

    def case(self, task: Task) -> Case:
        deployment = Deployment.model_validate(task.artifact)
        workspace = Workspace(deployment.files, SERVICES[deployment.service].check)
        return Case(workspace, deployment.expected, deployment.clue)

    def reference(self, task: Task) -> Script:
        return reference.solve(task.prompt)
