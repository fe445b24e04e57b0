"""Playing held-out tasks with a policy, in each environment apart."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from tracelake.core.errors import TracelakeError
from tracelake.core.types import Split
from tracelake.evaluation import capability
from tracelake.evaluation.rates import rates
from tracelake.lakehouse.materializer.rows import stored_episode
from tracelake.policy.config import FROM_SCRATCH
from tracelake.policy.model import Policy
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.playing import play_tasks
from tracelake.rollout.task_checks import CLAIM, TaskChecks
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import EvaluationCompleted, PublishedPolicy, TasksChecked
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.training.run import Run
from tracelake.training.stages.tasks import tagged

_HELD_OUT_DEMONSTRATIONS = 200
_TASKS = """SELECT task_id, bool_or(success) AS solved,
                   bool_or(expected_outcome IN ('escalate', 'no_change')) AS needs_no_fix
            FROM episodes WHERE run_id = ? AND environment = ? AND split = ? GROUP BY task_id ORDER BY task_id"""


@dataclass(frozen=True)
class Subject:
    arm: str
    version: str
    agent: Callable[[], Agent]
    published: PublishedPolicy | None = None
    """Workers can load only a policy of the home."""


def baseline(run: Run) -> None:
    """Where RL starts from, on validation tasks."""
    evaluate(run, _subject(run, run.history.latest("sft").policy), "validation")


def validate_if_due(run: Run, loaded: Policy | None = None) -> None:
    updates, every = run.history.of_stage("rl"), run.config.evaluation.every
    if every and updates and len(updates) % every == 0:
        evaluate(run, _subject(run, updates[-1].policy, loaded), "validation")


def evaluate_arms(run: Run) -> None:
    history, config = run.history, run.config.evaluation
    later = [history.latest(stage) for stage in ("rl", "sft_continued") if history.of_stage(stage)]
    for version in [history.latest("sft"), *later]:
        evaluate(run, _subject(run, version.policy), config.split)
        measure_capability(run, version.policy)
    check_tasks(run)


def check_tasks(run: Run) -> None:
    """The reference plays each task that no policy solved, and an idle agent each one that a policy fixed."""
    split = run.config.evaluation.split
    for environment in run.environments if run.config.evaluation.check_tasks else ():
        tasks = run.lake.rows("episodes", _TASKS, run.id, environment.name, split)
        checks = TaskChecks(_in_memory(run, environment), exact=False)
        unsolved = [row["task_id"] for row in tasks if not row["solved"]]
        broken = checks.reference_faults(unsolved) if environment.has_reference else {}
        fixed = [row["task_id"] for row in tasks if row["solved"] and not row["needs_no_fix"]]
        broken |= checks.idle_faults(fixed, CLAIM)
        checked = len(tasks) - (0 if environment.has_reference else len(unsolved))
        run.record(TasksChecked(environment=environment.name, split=split, checked=checked, broken=broken))


def _in_memory(run: Run, environment: Environment) -> Callable[[Agent, Sequence[str]], Iterator[EpisodeRecord]]:
    """A reference need not be the shortest solution, so a tight limit on turns does not count against a task."""
    budget = run.config.budget.model_copy(update={"turns": max(run.config.budget.turns, environment.turns)})
    return partial(play_tasks, run.lake, replace(run.context, budget=budget, in_memory=True), environment)


def measure_capability(run: Run, policy: PublishedPolicy) -> None:
    try:
        file = run.config.evaluation.text
        taught = _held_out_demonstrations(run) if run.config.model == FROM_SCRATCH and not file else ()
        measured = capability.measure(run.lake, policy, run.config.device, file, taught)
        if file and run.lake.home.blobs.get(measured.text_hash).decode() != capability.held_out_text(
            run.lake.home.masker, file
        ):
            run.announce(f"warning: {file} is not used, since the baseline was frozen with another text")
    except TracelakeError as error:
        run.announce(f"warning: general capability was not measured: {error}")


def _held_out_demonstrations(run: Run) -> Iterator[EpisodeRecord]:
    """The reference solution on validation tasks, of the kinds that SFT may have shown."""
    untaught = {tag for tag, share in run.config.sft.tag_shares.items() if not share}
    for environment in (each for each in run.environments if each.has_reference):
        tasks = tagged(environment, "validation", run.config.tags, untaught)
        played = _in_memory(run, environment)(ReferenceAgent(), tasks[:_HELD_OUT_DEMONSTRATIONS])
        yield from (each for each in played if each.ended.success)


def evaluate(run: Run, subject: Subject, split: Split) -> None:
    done = [(each.policy_version, each.environment, each.split) for each in run.history.evaluations]
    subject = replace(subject, agent=cache(subject.agent))
    for environment in run.environments:
        if (subject.version, environment.name, split) not in done:
            _evaluate_in(run, subject, environment, split)


def _subject(run: Run, policy: PublishedPolicy, loaded: Policy | None = None) -> Subject:
    agent = partial(run.agent, policy, run.config.evaluation.temperature, loaded)
    return Subject(policy.stage, policy.policy_version, agent, policy)


def _evaluate_in(run: Run, subject: Subject, environment: Environment, split: Split) -> None:
    config = run.config.evaluation
    task_ids = tagged(environment, split, run.config.tags)[: config.tasks]
    assignments = [
        # Every policy gets the same tasks and seeds, so that their results pair up.
        run.assignment(f"evaluation/{subject.version}/{split}/{index}/{attempt}", environment, task_id).model_copy(
            update={"seed": run.seed(task_id, attempt) if attempt else run.seed(task_id)}
        )
        for index, task_id in enumerate(task_ids, run.environments.index(environment) * config.tasks)
        for attempt in range(config.attempts)
    ]
    activity = f"{subject.arm} on {environment.name} {split}"
    if run.fleet and subject.published:
        episodes = run.fleet.play("evaluation", subject.published, assignments, activity)
    else:
        episodes = run.play(subject.agent(), assignments, activity)
    rows = []
    for _, record in run.lake.each_record([each.episode_id for each in episodes.values()]):
        if record is None:
            raise TracelakeError(f"episodes of {subject.arm} on {split} do not verify; `tracelake audit` says which")
        rows.append(stored_episode(record))
    run.router.accept("evaluation", episodes)
    result = {
        "arm": subject.arm,
        "split": split,
        "environment": environment.name,
        "policy_version": subject.version,
        "temperature": config.temperature,
        "episodes": len(episodes),
        "tasks": len(task_ids),
        "attempts": config.attempts,
    }
    run.record(EvaluationCompleted.model_validate(result | rates(rows)))
