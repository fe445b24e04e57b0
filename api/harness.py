"""Running a policy on a user's own folder and tools."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tracelake.api.runs import Runs
from tracelake.api.traces import StrPath
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import validated
from tracelake.lakehouse.lake import Lake
from tracelake.policy.config import endpoint_named, require_learner
from tracelake.rollout.agents.chat import ChatAgent
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.config import AgentSettings, Budget
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by, open_program
from tracelake.rollout.gateway.programs import AgentFunction
from tracelake.rollout.harness.folder import copy_of
from tracelake.rollout.harness.job import Job, load_tools
from tracelake.rollout.harness.outcome import JobOutcome, run_job
from tracelake.sandbox.gate import Approver, Gate
from tracelake.sandbox.scope import SignedScope
from tracelake.training.eval_config import ENDPOINT_BUDGET
from tracelake.training.policies.settings import PolicySettings


class Harness(Runs):
    def harness(
        self,
        policy: str,
        job: Job,
        scope: SignedScope,
        *,
        unreleased: bool = False,
        serves: str | None = None,
        instructions: str | None = None,
        turns: int | None = None,
        approver: Approver | None = None,
        agent: str | AgentFunction | None = None,
        agent_command: str | None = None,
        agent_mounts: Sequence[StrPath] = (),
    ) -> JobOutcome:
        """Run a policy on a job, under the gate. By default it gets its own system prompt and budget.

        For an endpoint, `serves` names the policy behind it, whose release and settings then count.
        """
        job.check_machine()
        given = self._with_names({"agent": agent, "agent_command": agent_command, "agent_mounts": agent_mounts})
        program = open_program(validated(AgentSettings, given, "the agent"), self._given_agents)
        with self._writing() as lake, ExitStack() as cleanup:
            model, own = self._deployed(lake, policy, serves, unreleased)
            prompts = set(own.instructions.values()) if instructions is None else {instructions}
            if len(prompts) == 1:
                job.instructions = prompts.pop()
            elif prompts:
                several = f"{serves or policy} was trained under {len(prompts)} system prompts"
                self._note(f"{several}, so it gets a general one; see --instructions.")
            budget = own.budget.model_copy(update={"turns": turns or own.budget.turns})
            context = EpisodeContext(self.home, self._note, budget=budget, scope=scope, approver=approver)
            cleanup.enter_context(job.connected())
            return run_job(lake, context, job, driven_by(program, model))

    def job(
        self,
        task: str,
        scope: SignedScope,
        folder: Path | None = None,
        tools: str | None = None,
        check: str | None = None,
        mcp: Path | None = None,
    ) -> Job:
        """A task of your own, on a copy of `folder`, with the Session that `tools` names and the servers in `mcp`."""
        if check is not None and not (folder and check.strip()):
            raise BadInput("--check names a command to run on --folder, so it needs both")
        if not (folder or tools or mcp):
            raise BadInput("give --folder, --tools, --mcp or several of them")
        workspace = copy_of(folder, Gate(scope, self.home.trust), check) if folder else None
        return Job(task, scope.scope, workspace, load_tools(tools) if tools else None, mcp)

    def _deployed(
        self, lake: Lake, policy: str, serves: str | None, unreleased: bool
    ) -> tuple[ChatAgent[Any], PolicySettings]:
        if (endpoint := endpoint_named(policy)) and not serves:
            if not unreleased:
                raise TracelakeError(
                    "an endpoint has no release; name the policy that it serves with --serves, or give --unreleased"
                )
            return EndpointAgent(endpoint, 0), PolicySettings(budget=Budget.model_validate(ENDPOINT_BUDGET))
        if serves and not endpoint:
            raise BadInput("--serves names the policy behind an endpoint, and this is no URL#MODEL")
        require_learner()
        from tracelake.training.policies.deployment import deployed_agent

        return deployed_agent(lake, serves or policy, self._sources(), endpoint, unreleased=unreleased)
