"""What a config will do, checked against its environments. Nothing here loads a model."""

import secrets
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.core.files import read_text, validated
from tracelake.core.types import Split
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import History, known_run
from tracelake.learner.config import objective_entry
from tracelake.policy.config import FROM_SCRATCH
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import load_environment
from tracelake.training.config import ExperimentConfig
from tracelake.training.stages.tasks import tagged


def plan(
    config: ExperimentConfig,
    load: Callable[[str], Environment] = load_environment,
    *,
    forked: bool = False,
    evaluating: bool = False,
) -> dict[str, str]:
    """Each stage, in order, with a line on its work."""
    if config.model == FROM_SCRATCH and "sft" not in config.stages and not forked:
        raise BadInput(f"stages: model {FROM_SCRATCH!r} knows nothing without sft; add it, or name a model")
    if config.model.startswith(("http://", "https://")) and not evaluating:
        cure = "`eval` evaluates it, and `collect` records its episodes for a model of your own to imitate"
        raise BadInput(f"model: an endpoint gives no weights, so it cannot be trained; {cure}")
    if config.rl.objective:
        objective_entry(config.rl.objective)
    elif config.rl.correction == "ppo_clip" and (config.rl.replay.share or config.rl.staleness):
        ways_out = "use decoupled_ppo, or set rl.replay.share and rl.staleness to 0"
        raise BadInput(f"rl.correction: ppo_clip is wrong for replayed or stale episodes; {ways_out}")
    environments = [*map(load, config.environment)]
    if len({each.name for each in environments}) < len(environments):
        raise BadInput("environment: two of them have one name")
    if not config.sft.where and {"sft", "sft_continued"} & {*config.stages}:
        for environment in (each for each in environments if not each.has_reference):
            cure = "record a teacher's episodes with `collect`, and choose them with sft.where"
            raise BadInput(f"stage sft: {environment.name} has no reference solution to imitate; {cure}")
    named = {*config.environment_weights, *filter(None, (each.environment for each in config.rl.teachers))}
    if unknown := named - {each.name for each in environments}:
        raise BadInput(f"environment_weights or rl.teachers name {min(unknown)!r}, which is not in `environment`")
    if config.evaluation.text:
        read_text(config.evaluation.text)
    if config.wandb and not find_spec("wandb"):
        raise BadInput("wandb: the mirror needs its library; install the extra `wandb`")
    for key, model in [("model", config.model), *(("rl.teachers", each.model) for each in config.rl.teachers)]:
        if model.startswith((".", "/")) and not Path(model).is_dir():
            raise BadInput(f"{key}: {model} is not a folder")
    if unknown := _unknown({tag for each in config.rl.teachers for tag in each.tags}, environments):
        raise BadInput(f"rl.teachers: no training task has the tag {min(unknown)!r}")
    if unknown := _unknown(set(config.rl.skip_tags), environments):
        raise BadInput(f"rl.skip_tags: no training task has the tag {min(unknown)!r}")
    sft, rl, evaluation = config.sft, config.rl, config.evaluation

    def tasks(split: Split, most: int) -> int:
        return sum(min(most, len(tagged(each, split, config.tags))) for each in environments)

    recorded = f"record up to {min(sft.demonstrations, tasks('train', sft.demonstrations))} demonstrations"
    demonstrations = f"take the episodes where {sft.where}" if sft.where else recorded
    work: dict[str, tuple[Split, str]] = {
        "sft": ("train", f"{demonstrations}, then {sft.updates * sft.steps_per_update} steps of {sft.batch_size}"),
        "baseline": ("validation", f"play {tasks('validation', evaluation.tasks)} validation tasks"),
        "rl": (
            "train",
            f"{rl.updates} {rl.method} updates of {rl.batch_size} episodes in groups of {rl.group_size}, "
            f"up to {rl.replay.share:.0%} replayed, staleness {rl.staleness}",
        ),
        "sft_continued": ("train", "more SFT from the sft policy, for as much compute as rl used"),
        "evaluation": (
            evaluation.split,
            f"play {tasks(evaluation.split, evaluation.tasks)} {evaluation.split} tasks with each arm",
        ),
    }
    for stage in config.stages:
        for environment in environments:
            also: list[Split] = ["validation"] if stage == "rl" and evaluation.every else []
            for split in [work[stage][0], *also]:
                skipped = rl.skip_tags if (stage, split) == ("rl", "train") else ()
                if not (task_ids := tagged(environment, split, config.tags, skipped)):
                    which = " that `tags` and `rl.skip_tags` leave" if config.tags or skipped else ""
                    raise BadInput(f"stage {stage} needs {split} tasks, and {environment.name} has none{which}")
                if not isinstance(task_ids[0], str):
                    raise BadInput(f"{environment.name}: task_ids must return text")
    return {stage: work[stage][1] for stage in config.stages}


def with_enough_turns(config: ExperimentConfig, load: Callable[[str], Environment]) -> ExperimentConfig:
    return config.model_copy(update={"budget": config.budget.enough_for(map(load, config.environment))})


def new_run_id(config: ExperimentConfig) -> str:
    return f"{config.name}-{secrets.token_hex(4)}"


def unknown_tags(config: ExperimentConfig, load: Callable[[str], Environment] = load_environment) -> set[str]:
    """Those in `sft.tag_shares` that no training task has. Not an error, as a recipe may be put to other tasks."""
    return _unknown(set(config.sft.tag_shares), map(load, config.environment))


def check_against_lake(lake: Lake, config: ExperimentConfig) -> None:
    """The part of a config that only a lake can check."""
    if config.sft.where and "sft" in config.stages:
        _check_selection(lake, config.sft.where)
    if "rl" not in config.stages:
        return
    if config.rl.replay.where:
        lake.matching(config.rl.replay.where, among=())
    for name in config.rl.replay.runs:
        if not History.read(lake, name).of_stage("rl"):
            raise BadInput(f"rl.replay.runs: this home has no run {name!r} with RL updates")


def _check_selection(lake: Lake, condition: str) -> None:
    if not (matching := lake.matching(condition)):
        raise BadInput("sft.where: no episode meets the condition")
    if not lake.matching("split = 'train'", among=matching):
        cure = "for imported ones, run the import again with --split train"
        raise BadInput(f"sft.where: none of the {len(matching)} episodes that meet it is in the train split; {cure}")


def _unknown(unknown: set[str], environments: Iterable[Environment]) -> set[str]:
    for environment in environments:
        for task_id in environment.task_ids("train"):
            if unknown:
                unknown.difference_update(environment.tags_of(task_id))
    return unknown


def training_run(lake: Lake, run_id: str) -> tuple[History, ExperimentConfig]:
    history = known_run(lake, run_id)
    assert history.started is not None
    if history.started.kind != "training":
        raise BadInput(f"{run_id} is an evaluation, which trains nothing; `tracelake eval` makes a new one")
    return history, validated(ExperimentConfig, history.started.config, f"run {run_id}")
