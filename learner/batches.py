"""From recorded episodes to an update's samples, each with the record of how it was used."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from tracelake.learner.config import ObjectiveConfig
from tracelake.learner.methods.grpo import Baseline, overlong_penalty
from tracelake.learner.methods.raft import best_of
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.replay.buffer.checks import BatchRow, check_batch
from tracelake.stream.control_events import TrainingSample
from tracelake.stream.episode_record import EpisodeRecord


def fresh_use(record: EpisodeRecord, lag: int, config: ObjectiveConfig, max_tokens: int) -> TrainingSample:
    action_tokens = sum(turn.action.completion_tokens or 0 for turn in record.turns)
    penalty = overlong_penalty(action_tokens, max_tokens, config.overlong_share * max_tokens)
    return TrainingSample(
        episode_id=record.id,
        hash=record.last.hash,
        origin="fresh",
        lag=lag,
        reward=record.ended.reward,
        penalty=penalty + (0.0 if record.ended.authorized else config.violation_penalty),
    )


def compared(
    uses: Iterable[TrainingSample],
    group_of: Callable[[TrainingSample], Hashable],
    config: ObjectiveConfig,
    left_out: Counter[str],
) -> list[TrainingSample]:
    """With advantages within each group. Episodes with no reward were left out before, so they count nowhere."""
    groups: dict[Hashable, list[TrainingSample]] = defaultdict(list)
    for use in uses:
        groups[group_of(use)].append(use)
    kept = []
    for group in groups.values():
        if baseline := Baseline.of(rewards := [_ranked(use) for use in group]):
            figures = {"baseline_mean": baseline.mean, "baseline_std": baseline.std}
            for use, is_best in zip(group, best_of(rewards), strict=True):
                ranked = use.model_copy(update=figures | {"advantage": is_best})
                kept.append(ranked.model_copy(update={"advantage": _group_advantage(ranked, config)}))
        else:
            left_out["alone_in_group"] += len(group)
    return kept


def samples_of(
    uses: Sequence[TrainingSample],
    records: Mapping[str, EpisodeRecord],
    config: ObjectiveConfig,
    teachers: Mapping[str, Scorer],
    reference: Scorer | None,
) -> list[Sample]:
    """It goes by the uses alone, so an update's record is enough to make its samples again."""

    samples = [
        Sample(
            records[use.episode_id].segments(),
            _group_advantage(use, config),
            _ranked(use),
            use.weight,
            replayed=use.origin == "replay",
            lag=use.lag or 0,
        )
        for use in uses
    ]
    taught: dict[Sample, Tensor] = {}
    for version, teacher in teachers.items():
        taught |= teacher.logprobs([each for use, each in zip(uses, samples, strict=True) if use.teacher == version])
    referred = reference.logprobs(samples) if reference else {}
    return [replace(each, teacher_logprobs=taught.get(each), reference_logprobs=referred.get(each)) for each in samples]


def check_samples(uses: Sequence[TrainingSample], samples: Sequence[Sample], vocabulary_size: int) -> None:
    distinct = {use.episode_id: (use, sample) for use, sample in zip(uses, samples, strict=True)}
    rows = [
        BatchRow(use.episode_id, segment, use.reward, sample.advantage)
        for use, sample in distinct.values()
        for segment in sample.segments
    ]
    check_batch(rows, vocabulary_size, sampled=any(use.origin != "demonstration" for use in uses))


def _group_advantage(use: TrainingSample, config: ObjectiveConfig) -> float:
    """From the recorded baseline, since a teacher's advantages take the place of the recorded advantage."""
    if use.baseline_mean is None or use.baseline_std is None:
        return 0.0
    if config.method == "raft":
        return use.advantage or 0.0
    return Baseline(use.baseline_mean, use.baseline_std).advantage(_ranked(use), divide_by_std=config.divide_by_std)


def _ranked(use: TrainingSample) -> float:
    return (use.reward or 0) - use.penalty
