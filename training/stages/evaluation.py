"""Playing held-out tasks with a policy, in each environment apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

from tracelake.core.errors import TracelakeError
from tracelake.core.types import Split
from tracelake.evaluation import capability
from tracelake.evaluation.rates import rates
from tracelake.lakehouse.materializer.events_to_tables import catch_up
from tracelake.lakehouse.materializer.rows import EVALUATION_PREFIX, stored_episode
from tracelake.policy.config import FROM_SCRATCH
from tracelake.policy.model import Policy
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.scheduler import Agent
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import EvaluationCompleted, PublishedPolicy
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.training.run import Run
from tracelake.training.stages.task_checks import check_tasks, rehearsed

_HELD_OUT_DEMONSTRATIONS = 200


@dataclass(frozen=True)
class Subject:
    arm: str
    version: str
    agent: Callable[[], Agent]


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


def measure_capability(run: Run, policy: PublishedPolicy) -> None:
    catch_up(run.lake)
    try:
        file = run.config.evaluation.text
        taught = _held_out_demonstrations(run) if run.config.model == FROM_SCRATCH and not file else ()
        measured = capability.measure(run.lake, policy, run.config.device, file, taught)
        if file and run.lake.home.blobs.get(measured.text_hash).decode() != capability.held_out_text(run.lake, file):
            run.announce(f"warning: {file} is not used, since the baseline was frozen with another text")
    except TracelakeError as error:
        run.announce(f"warning: general capability was not measured: {error}")


def _held_out_demonstrations(run: Run) -> Iterator[EpisodeRecord]:
    """The reference solution on validation tasks, of the kinds that SFT may have shown."""
    untaught = {tag for tag, share in run.config.sft.tag_shares.items() if not share}
    for environment in run.environments:
        tasks = (
            each for each in environment.task_ids("validation") if untaught.isdisjoint(environment.task(each).tags)
        )
        played = rehearsed(run, environment, ReferenceAgent(), list(islice(tasks, _HELD_OUT_DEMONSTRATIONS)))
        yield from (each.as_recording() for each in played if each.ending.success)


def evaluate(run: Run, subject: Subject, split: Split) -> None:
    done = [(each.policy_version, each.environment, each.split) for each in run.history.evaluations]
    agent = cache(subject.agent)
    for environment in run.environments:
        if (subject.version, environment.name, split) not in done:
            _evaluate_in(run, subject, agent(), environment, split)


def _subject(run: Run, policy: PublishedPolicy, loaded: Policy | None = None) -> Subject:
    return Subject(
        policy.stage, policy.policy_version, partial(run.agent, policy, run.config.evaluation.temperature, loaded)
    )


def _evaluate_in(run: Run, subject: Subject, agent: Agent, environment: Environment, split: Split) -> None:
    config = run.config.evaluation
    task_ids = environment.task_ids(split)[: config.tasks]
    assignments = [
        # Every policy gets the same tasks and seeds, so that their results pair up.
        run.assignment(
            f"{EVALUATION_PREFIX}{subject.version}/{split}/{index}/{attempt}", environment, task_id
        ).model_copy(update={"seed": run.seed(task_id, attempt) if attempt else run.seed(task_id)})
        for index, task_id in enumerate(task_ids, run.environments.index(environment) * config.tasks)
        for attempt in range(config.attempts)
    ]
    episodes = run.play(agent, assignments, f"{subject.arm} on {environment.name} {split}")
    run.router.accept(episodes)
    rows = []
    for _, record in run.lake.each_record([each.episode_id for each in episodes.values()]):
        if record is None:
            raise TracelakeError(f"episodes of {subject.arm} on {split} do not verify; `tracelake audit` says which")
        rows.append(stored_episode(record))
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
