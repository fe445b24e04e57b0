"""What a config will do, checked against its environments. Nothing here loads a model."""

from importlib.util import find_spec
from pathlib import Path

from tracelake.experiment.config import ExperimentConfig
from tracelake.sandbox.registry import load_environment
from tracelake.stream.errors import BadInput
from tracelake.stream.models import Split


def plan(config: ExperimentConfig) -> dict[str, str]:
    """Each stage, in order, with a line on its work."""
    environments = [load_environment(name) for name in config.environment]
    if len({each.name for each in environments}) < len(environments):
        raise BadInput("environment: two of them have one name")
    named = {*config.environment_weights, *filter(None, (each.environment for each in config.rl.teachers))}
    if unknown := named - {each.name for each in environments}:
        raise BadInput(f"environment_weights or rl.teachers name {min(unknown)!r}, which is not in `environment`")
    if config.wandb and not find_spec("wandb"):
        raise BadInput("wandb: the mirror needs its library; install the extra `wandb`")
    if config.model.startswith((".", "/")) and not Path(config.model).is_dir():
        raise BadInput(f"model: {config.model} is not a folder")
    sft, rl, evaluation = config.sft, config.rl, config.evaluation

    def tasks(split: Split, most: int) -> int:
        return sum(min(most, len(each.task_ids(split))) for each in environments)

    work: dict[str, tuple[Split, str]] = {
        "sft": (
            "train",
            f"record up to {min(sft.demonstrations, tasks('train', sft.demonstrations))} demonstrations, "
            f"then {sft.updates * sft.steps_per_update} steps of {sft.batch_size}",
        ),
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
            validated: list[Split] = ["validation"] if stage == "rl" and evaluation.every else []
            for split in [work[stage][0], *validated]:
                if not environment.task_ids(split):
                    raise BadInput(f"stage {stage} needs {split} tasks, and {environment.name} has none")
    return {stage: work[stage][1] for stage in config.stages}


def unknown_tags(config: ExperimentConfig) -> set[str]:
    """Those in `sft.tag_shares` that no training task has. Not an error, as a recipe may be put to other tasks."""
    unknown = set(config.sft.tag_shares)
    for environment in map(load_environment, config.environment):
        for task_id in environment.task_ids("train"):
            if unknown:
                unknown.difference_update(environment.task(task_id).tags)
    return unknown
