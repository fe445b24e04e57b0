"""The RL stage: take a batch, update, publish."""

import io
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from tracelake.core.errors import BadInput
from tracelake.lakehouse.materializer.events_to_tables import catch_up
from tracelake.learner.batches import check_samples, samples_of
from tracelake.learner.reinforcement import LearningRates, TokenFigures
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer, Teacher
from tracelake.learner.trainer import Trainer
from tracelake.rollout.agents.model import ModelAgent
from tracelake.stream.control_events import TrainingSample
from tracelake.training.config import RlConfig
from tracelake.training.policies.names import named_policy
from tracelake.training.policies.red_team import is_red_team
from tracelake.training.run import Run
from tracelake.training.stages import evaluation
from tracelake.training.stages.batching import Batch, Batcher
from tracelake.training.stages.difficulty import kind_of, updated_headroom
from tracelake.training.stages.gaps import GapMeter
from tracelake.training.stages.group_source import close_lost_episodes, open_group_source


def train(run: Run, teachers: Sequence[Teacher], *, outside_workers: bool) -> None:
    config, history = run.config.rl, run.history
    evaluation.validate_if_due(run)
    if len(history.of_stage("rl")) >= config.updates:
        close_lost_episodes(run)
        return
    for teacher in teachers:
        teacher.check_tokenizer(history.latest().policy.tokenizer_hash)
    with open_group_source(run, outside_workers=outside_workers) as groups:
        trainer = run.store.trainer("rl", history.latest("sft", "rl"), config, config)
        start = history.latest("sft").policy
        reference = Scorer(run.store.load(start), config, config.temperature) if config.kl_weight else None
        scorers = {each.version: each.scorer for each in teachers}
        batcher, meter = Batcher(run, groups, teachers), GapMeter(run)
        # Drafts come from the last update alone, so that a resumed run drafts alike, and so rounds alike.
        last_uses = [use for each in history.updates(run.lake, history.of_stage("rl")[-1:]) for use in each.samples]
        for update in range(len(history.of_stage("rl")), config.updates):
            groups.publish(history.latest("sft", "rl").policy, trainer.policy)
            if not (outside_workers or config.staleness) and isinstance(agent := run.pool.agent, ModelAgent):
                agent.generator.expect(_turns_of(run, last_uses))
            batch = batcher.batch(update)
            samples = samples_of(batch.uses, batch.records, config, scorers, reference)
            _learn(run, trainer, batch, samples, meter, groups.drawn)
            batcher.used(batch, update)
            last_uses = batch.uses
            evaluation.validate_if_due(run, trainer.policy)
            run.tables.keep_up()
            run.progress("rl", update + 1, config.updates, _remark(batch))
    catch_up(run.lake)


def load_teachers(run: Run) -> list[Teacher]:
    config, teachers = run.config.rl, []
    for each in config.teachers:
        policy, version = named_policy(run.lake, each.model, run.config.device)
        if is_red_team(run.lake, policy, version) and not run.config.red_team:
            raise BadInput(f"teacher {each.model} comes from a red-team run, so its student needs red_team = true")
        teachers.append(Teacher(each, version or policy.external_version(), Scorer(policy, config, config.temperature)))
    return teachers


def rates_at(config: RlConfig, update: int) -> LearningRates:
    if not config.has_critic:
        return LearningRates(config.rate_at(update, update / config.updates))
    since = update - config.critic.warmup_updates
    policy = config.rate_at(since, update / config.updates) if since >= 0 else 0.0
    return LearningRates(policy, config.learning_rate * config.critic.learning_rate_factor)


def _turns_of(run: Run, uses: Sequence[TrainingSample]) -> Iterator[tuple[list[int], list[int]]]:
    records = run.lake.records(episode_ids := [use.episode_id for use in uses])
    for record in filter(None, map(records.get, episode_ids)):
        for tokens in filter(None, (turn.action.tokens for turn in record.turns)):
            yield list(tokens.prompt_ids), list(tokens.completion_ids)


def _learn(run: Run, trainer: Trainer, batch: Batch, samples: list[Sample], meter: GapMeter, groups_drawn: int) -> None:
    config, update = run.config.rl, len(run.history.of_stage("rl"))
    check_samples(batch.uses, samples, trainer.policy.vocabulary_size)
    metrics, figures = trainer.reinforce(samples, rates_at(config, update), run.config.max_action_tokens)
    sampled = sum(len(each.token_ids) for use in batch.played for each in batch.records[use.episode_id].segments())
    scored = sum(
        each.token_count * ((each.teacher_logprobs is not None) + (each.reference_logprobs is not None))
        for each in samples
    )
    more = {
        "reward": batch.reward,
        "sampler_trainer_gap": meter.checked_gap(batch, figures, trainer.policy),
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
        groups_drawn=groups_drawn,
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


def _remark(batch: Batch) -> str:
    fresh = {reason: count for reason, count in batch.left_out.items() if not reason.startswith("replay_")}
    return f"reward {batch.reward:.2f}" + (f", left out {fresh}" if fresh else "")
