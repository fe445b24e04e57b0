"""Playing held-out tasks with each arm's last policy, in each environment apart."""

from tracelake.experiment.rates import rates
from tracelake.experiment.run import Run
from tracelake.policy.model import Policy
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import EvaluationCompleted, PublishedPolicy
from tracelake.stream.errors import TracelakeError
from tracelake.stream.models import Split


def baseline(run: Run) -> None:
    """Where RL starts from, on validation tasks."""
    for environment in run.environments:
        _evaluate(run, run.history.latest("sft").policy, environment, "validation")


def validate_if_due(run: Run, loaded: Policy | None = None) -> None:
    updates, every = run.history.of_stage("rl"), run.config.evaluation.every
    for environment in run.environments if every and updates and len(updates) % every == 0 else ():
        _evaluate(run, updates[-1].policy, environment, "validation", loaded)


def evaluate_arms(run: Run) -> None:
    history = run.history
    later = [history.latest(stage) for stage in ("rl", "sft_continued") if history.of_stage(stage)]
    for environment in run.environments:
        for version in [history.latest("sft"), *later]:
            _evaluate(run, version.policy, environment, run.config.evaluation.split)


def _evaluate(
    run: Run, policy: PublishedPolicy, environment: Environment, split: Split, loaded: Policy | None = None
) -> None:
    arm, config = policy.stage, run.config.evaluation
    done = [(each.policy_version, each.environment, each.split) for each in run.history.evaluations]
    if (policy.policy_version, environment.name, split) in done:
        return
    first = run.environments.index(environment) * config.tasks
    assignments = [
        # Every arm gets the same tasks and seeds, so that their results pair up.
        run.assignment(f"evaluation/{policy.step}/{split}/{index}", environment, task_id).model_copy(
            update={"seed": run.seed(task_id)}
        )
        for index, task_id in enumerate(environment.task_ids(split)[: config.tasks], first)
    ]
    agent = run.agent(policy, config.temperature, loaded)
    episodes = run.play(agent, assignments, f"{arm} on {environment.name} {split}")
    run.router.accept(episodes)
    recordings = run.lake.recordings([each.episode_id for each in episodes.values()])
    if len(recordings) < len(episodes):
        raise TracelakeError(f"episodes of {arm} on {split} do not verify; `tracelake audit` says which")
    result = {
        "arm": arm,
        "split": split,
        "environment": environment.name,
        "policy_version": policy.policy_version,
        "temperature": config.temperature,
        "episodes": len(episodes),
    }
    run.record(EvaluationCompleted.model_validate(result | rates([each.ended for each in recordings.values()])))
