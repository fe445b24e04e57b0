"""The RL stage: take a batch, update, publish."""

import io
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from tracelake.core.display import tally
from tracelake.core.errors import BadInput
from tracelake.learner.reinforcement import TokenFigures
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer, Teacher
from tracelake.learner.trainer import Trainer
from tracelake.stream.control_events import TrainingSample
from tracelake.training.config import RlConfig
from tracelake.training.policies.names import is_red_team, named_policy
from tracelake.training.run import Run
from tracelake.training.stages import evaluation
from tracelake.training.stages.batching import Batch, Batcher
from tracelake.training.stages.difficulty import kind_of, updated_headroom
from tracelake.training.stages.gaps import GapMeter
from tracelake.training.stages.group_queue import GroupQueue
from tracelake.training.stages.group_source import close_lost_episodes, open_group_source
from tracelake.training.updates import Learner, Reinforced


def train(run: Run, teachers: Sequence[Teacher]) -> None:
    config, history = run.config.rl, run.history
    evaluation.validate_if_due(run)
    if len(history.of_stage("rl")) >= config.updates:
        close_lost_episodes(run)
        return
    for teacher in teachers:
        teacher.check_tokenizer(history.latest().policy.tokenizer_hash)
    with open_group_source(run) as groups:
        learner, meter, batch = _learner(run, teachers), GapMeter(run), _last_batch(run)
        batcher, policy = Batcher(run, groups, teachers), learner.trainer.policy
        for update in range(len(history.of_stage("rl")), config.updates):
            groups.publish(history.latest("sft", "rl").policy, policy, batch.turns())
            batch = batcher.batch(update)
            result = learner.reinforce(update, batch.uses, batch.records)
            gap = meter.checked_gap(batch, result.figures, policy)
            _commit(run, learner.trainer, batch, result, gap, groups.queue)
            batcher.used(batch, update)
            evaluation.validate_if_due(run, policy)
            run.progress("rl", update + 1, config.updates, _remark(batch, groups.queue))


def load_teachers(run: Run) -> list[Teacher]:
    config, teachers = run.config.rl, []
    for each in config.teachers:
        policy, version = named_policy(run.lake, each.model, run.config.device)
        if is_red_team(run.lake, policy, version) and not run.config.red_team:
            raise BadInput(f"teacher {each.model} comes from a red-team run, so its student needs red_team = true")
        teachers.append(Teacher(each, version or policy.external_version(), Scorer(policy, config, config.temperature)))
    return teachers


def _learner(run: Run, teachers: Sequence[Teacher]) -> Learner:
    config, start = run.config.rl, run.history.latest("sft").policy
    trainer = run.store.trainer("rl", run.history.latest("sft", "rl"), config, config)
    reference = Scorer(run.store.load(start), config, config.temperature) if config.kl_weight else None
    return Learner(trainer, run.config, {each.version: each.scorer for each in teachers}, reference)


def _last_batch(run: Run) -> Batch:
    """The sampler drafts from the last update alone, so that a resumed run drafts alike, and so rounds alike."""
    uses = [use for each in run.history.updates(run.lake, run.history.of_stage("rl")[-1:]) for use in each.samples]
    return Batch(uses, run.lake.records([use.episode_id for use in uses]))


def _commit(run: Run, trainer: Trainer, batch: Batch, result: Reinforced, gap: float, queue: GroupQueue) -> None:
    config, samples, metrics, figures = run.config.rl, result.samples, result.metrics, result.figures
    sampled = sum(len(each.token_ids) for use in batch.played for each in batch.records[use.episode_id].segments())
    scored = sum(
        each.token_count * ((each.teacher_logprobs is not None) + (each.reference_logprobs is not None))
        for each in samples
    )
    more = {
        "reward": batch.reward,
        "sampler_trainer_gap": gap,
        "equal_reward_share": batch.equal_reward_share,
        "compute_tokens": metrics.compute_tokens + sampled + scored,
    }
    batch.uses = [
        _as_used(use, figures.advantages[each], config) for use, each in zip(batch.uses, samples, strict=True)
    ]
    run.commit_update(
        "rl",
        trainer,
        batch.uses,
        metrics.model_copy(update=more),
        batch.left_out,
        optimizer_steps=config.optimizer_steps,
        token_figures=run.lake.home.blobs.put(_as_parquet(samples, figures)),
        groups_drawn=queue.drawn,
        groups_carried=tuple(queue.carried),
        headroom=_headroom(run, batch) if config.focus else {},
    )


def _headroom(run: Run, batch: Batch) -> dict[str, float]:
    played = ((batch.records[use.episode_id].started, use.reward or 0) for use in batch.played)
    rewards = ((kind_of(each.environment, each.tags), each.group_id, reward) for each, reward in played)
    return updated_headroom(run.history.latest("rl").headroom, rewards)


def _as_used(use: TrainingSample, advantages: Tensor, config: RlConfig) -> TrainingSample:
    if config.compares_groups and not config.teachers:
        return use
    return use.model_copy(update={"advantage": float(advantages.mean()), "priority": float(advantages.abs().mean())})


def _as_parquet(samples: Sequence[Sample], figures: TokenFigures) -> bytes:
    columns = {
        name: pa.array([found[each].tolist() if each in found else None for each in samples], pa.list_(pa.float32()))
        for name, found in vars(figures).items()
    }
    content = io.BytesIO()
    pq.write_table(pa.table({"ordinal": pa.array(range(len(samples)), pa.int64()), **columns}), content)
    return content.getvalue()


def _remark(batch: Batch, queue: GroupQueue) -> str:
    fresh = {reason: count for reason, count in batch.left_out.items() if not reason.startswith("replay_")}
    carried = f", groups carried over: {count}" if (count := len(queue.carried)) else ""
    return f"reward {batch.reward:.2f}{carried}" + (f", left out: {tally(fresh)}" if fresh else "")
