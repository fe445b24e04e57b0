import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from playing import play_all
from small_models import ARCHITECTURES, HERMES, PLAIN, REWRITING, random_policy
from toy_environment import Toy

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.learner.config import CriticConfig, ObjectiveConfig, OptimizerConfig
from tracelake.learner.network.packing import pack
from tracelake.learner.reinforcement import LearningRates
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.learner.trainer import Trainer
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.config import LoraConfig
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import Budget
from tracelake.stream.episode_record import Segment

TASKS = [f"train-{index}" for index in range(4)]
RATES = LearningRates(1e-3, 1e-3)


def rollouts(lake, policy, temperature=1.0):
    agent = ModelAgent(LocalGenerator(policy, "v", temperature))
    return play_all(lake, agent, Toy(), TASKS, budget=Budget(turns=3, tokens_per_turn=12))


def logprobs_of(policy, sample, temperature=1.0):
    return Scorer(policy, OptimizerConfig(), temperature).logprobs([sample])[sample]


def plain_logprobs(policy, sample):
    """Each segment alone, through the model as it is."""
    found = []
    for segment in sample.segments:
        ids = torch.tensor(segment.token_ids)
        logprobs = policy.model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        found.append(logprobs[segment.action_mask[1:]])
    return torch.cat(found)


def branching_samples():
    """Episodes of one or two segments, which part from each other at many places. Some are the same throughout."""
    rng, samples = random.Random(0), []
    for index, advantage in enumerate([1, -0.5, 0, 2, -1, 0.3, 0.7, -2]):
        segments = [Segment() for _ in range(1 + index % 2)]
        for segment in segments:
            segment.extend([7] * 20 + [index // 4] * 9, [rng.randrange(2), 5])
            for _ in range(rng.randrange(3)):
                segment.extend([9] * rng.randint(1, 3), rng.choices(range(2), k=2))
            segment.logprobs += [rng.uniform(-7, -5) for _ in range(sum(segment.action_mask))]
        samples.append(Sample(segments, advantage, reward=rng.random(), weight=rng.uniform(0.5, 1)))
    return samples


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize(
    ("template", "segments"), [(HERMES, 1), (PLAIN, 1), (REWRITING, 3)], ids=["hermes", "plain", "rewriting"]
)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampler_and_trainer_agree_on_what_the_lake_holds(lake, architecture, template, segments, temperature):
    policy = random_policy(template, architecture)
    records = rollouts(lake, policy, temperature)
    assert Counter(len(each.segments()) for each in records) == {segments: 4}
    sample = Sample([segment for each in records for segment in each.segments()])
    assert (logprobs_of(policy, sample, temperature) - sample.behaviour_logprobs).abs().max() < 1e-3
    assert (logprobs_of(policy, sample, temperature * 1.5) - sample.behaviour_logprobs).abs().max() > 1e-2


def gradient_of(policy, samples, memory=None, **objective):
    """The policy's, then the critic's."""
    optimizer = OptimizerConfig(max_gradient_norm=1e9, **memory or {})
    trainer, gradients = Trainer(policy, optimizer, ObjectiveConfig(**objective)), []
    for network in filter(None, [trainer.actor, trainer.critic]):
        network.optimizer.register_step_pre_hook(
            lambda stepping, *_: gradients.extend(
                weight.grad.flatten() for weight in stepping.param_groups[0]["params"] if weight.grad is not None
            )
        )
    trainer.reinforce(samples, RATES, 36)
    return torch.cat(gradients)


MEMORY = [
    {"microbatch_tokens": 1},
    {"microbatch_tokens": 70},
    {"microbatch_tokens": 10_000},
    {"logits_chunk": 1000},
    {"activation_checkpointing": True, "logits_chunk": 1},
]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "granite", "bloom"])
def test_the_gradient_is_the_plain_one_however_memory_is_spent(architecture):
    policy, samples = random_policy(architecture=architecture), branching_samples()
    for sample in samples:
        logprobs = plain_logprobs(policy, sample)
        weights = (logprobs.detach() - sample.behaviour_logprobs).exp().clamp(max=2)
        loss = -sample.advantage * sample.weight * (weights * logprobs).sum()
        (loss / sum(each.action_count for each in samples)).backward()
    expected = torch.cat([weight.grad.flatten() for weight in policy.model.parameters()])
    for memory in MEMORY:
        found = gradient_of(random_policy(architecture=architecture), samples, memory)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "objective",
    [
        {"correction": "topr", "reduction": "episode_mean"},
        {"method": "sao", "correction": "band", "critic": {"length_alpha": 1.5}},
        {"method": "hybrid", "correction": "vtrace"},
        {"method": "ppo", "correction": "ppo_clip"},
        {"objective": "toy-reinforce"},
    ],
    ids=str,
)
def test_no_method_depends_on_packing(objective):
    first, *others = (gradient_of(random_policy(), branching_samples(), memory, **objective) for memory in MEMORY)
    assert first.abs().max() > 1e-3
    for other in others:
        torch.testing.assert_close(other, first, atol=1e-5, rtol=1e-3)


def test_two_threads_give_the_same_gradient_bit_for_bit():
    samples = [
        replace(each, advantage=random.Random(n).gauss(0, 1)) for n, each in enumerate(branching_samples() * 100)
    ]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, *others = (gradient_of(random_policy(), samples) for _ in range(6))
    finally:
        torch.set_num_threads(threads)
    assert all(first.equal(each) for each in others)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_long_episode_with_rewritten_history_is_not_read_again_for_each_turn(adapted):
    rng, segments, policy = random.Random(0), [Segment() for _ in range(24)], random_policy()
    trunk = rng.choices(range(256), k=600)
    for turn, segment in enumerate(segments, 1):
        segment.extend(trunk[: 25 * turn], rng.choices(range(256), k=4))
        segment.logprobs += [-50.0] * 4
    if adapted:
        policy.add_lora(LoraConfig(), 0)
    sample, [[row]] = Sample(segments, 1.0), pack(segments, 64, trees=True)[-1:]
    assert row.is_wide and sum(len(each.ids) for [each] in pack(segments, 64, trees=True)) < sample.token_count / 4
    # Every weight is at its cap of 2.
    (-2 * plain_logprobs(policy, sample).mean()).backward()
    expected = torch.cat([weight.grad.flatten() for weight in policy.model.parameters() if weight.requires_grad])
    policy.model.zero_grad()
    torch.testing.assert_close(gradient_of(policy, [sample], {"microbatch_tokens": 64}), expected, atol=1e-5, rtol=1e-3)


def test_a_shared_start_goes_through_the_model_once():
    policy, tokens = random_policy(), []
    scorer, samples = Scorer(policy, OptimizerConfig(), 1.0), branching_samples()
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    scorer.logprobs(samples)
    assert sum(tokens) < sum(each.token_count for each in samples) / 3


@pytest.mark.parametrize(("memory", "passes"), [({}, 1), ({"activation_checkpointing": True}, 2)])
def test_activation_checkpointing_computes_each_layer_again(memory, passes):
    policy, calls = random_policy(), []
    trainer = Trainer(policy, OptimizerConfig(**memory), None)
    policy.model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    trainer.imitate(branching_samples(), [1e-3])
    assert len(calls) == passes


def test_no_more_logits_than_a_chunk_exist_at_once():
    policy, sizes = random_policy(), []
    trainer = Trainer(policy, OptimizerConfig(logits_chunk=1000), None)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    trainer.imitate(branching_samples(), [1e-3])
    assert 500 < max(sizes) <= 1000


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_sft_loss_is_the_mean_over_action_tokens(precision, tolerance):
    policy, samples = random_policy(), branching_samples()
    expected = -torch.cat([plain_logprobs(policy, each) for each in samples]).mean().item()
    found = Trainer(policy, OptimizerConfig(precision=precision), None).imitate(samples, [1e-3]).loss
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("correction", ["decoupled_ppo", "truncated_is"])
def test_replayed_tokens_are_weighed_by_their_stored_logprobs(lake, correction):
    [segment] = rollouts(lake, random_policy())[0].segments()
    on_policy = gradient_of(random_policy(), [Sample([segment], 1.0)], correction=correction)
    segment.logprobs[:] = [logprob - 5 for logprob in segment.logprobs]
    capped = gradient_of(random_policy(), [Sample([segment], 1.0, replayed=True)], correction=correction)
    torch.testing.assert_close(capped, 2 * on_policy, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_an_update_moves_toward_the_better_episode(lake, method, lora):
    policy = random_policy()
    if lora:
        policy.add_lora(LoraConfig(rank=2), seed=0)
    good, bad = (each.segments() for each in rollouts(lake, policy)[:2])
    before = {name: weight.clone() for name, weight in policy.model.named_parameters()}
    good, bad = Sample(good, 1.0, reward=1), Sample(bad, -1.0, reward=0)
    objective = ObjectiveConfig(method=method, optimizer_steps=2 if method == "grpo" else 1)
    metrics, _ = Trainer(policy, OptimizerConfig(), objective).reinforce([good, bad], RATES, 36)
    assert metrics.sampler_trainer_gap < 1e-3
    assert logprobs_of(policy, good).sum() > good.behaviour_logprobs.sum()
    assert logprobs_of(policy, bad).sum() < bad.behaviour_logprobs.sum()
    changed = [name for name, weight in policy.model.named_parameters() if not weight.equal(before[name])]
    assert {"lora" in name for name in changed} == {lora}


def test_the_critic_learns_values_before_it_sees_the_token_and_warm_up_leaves_the_policy_alone():
    def episode(task, answer, reward):
        segment = Segment(logprobs=[-1.0, -1.0])
        segment.extend([task] * 5, [answer])
        segment.extend([9, 9], [3])
        return Sample([segment], reward=reward)

    policy, samples = random_policy(), [episode(1, 1, 1), episode(1, 2, 0), episode(2, 1, 0), episode(2, 2, 0)]
    before = policy.external_version()
    trainer = Trainer(
        policy, OptimizerConfig(), ObjectiveConfig(method="sao", critic=CriticConfig(freeze_attention=True))
    )
    assert not any("attn" in name for name in trainer.critic.weights())
    for _ in range(150):
        _, figures = trainer.reinforce(samples, LearningRates(0, 1e-2), 36)
    found = torch.stack([figures.values[each] for each in samples])
    torch.testing.assert_close(found, torch.tensor([[0.5, 1], [0.5, 0], [0, 0], [0, 0]]), atol=0.08, rtol=0)
    assert policy.external_version() == before


def test_a_teacher_changes_advantages_after_whitening_and_never_the_critic():
    samples = branching_samples()
    taught = [replace(each, teacher_logprobs=each.behaviour_logprobs + 3) for each in samples]
    trainers = [
        Trainer(random_policy(), OptimizerConfig(), ObjectiveConfig(method="ppo", teacher_weight=0.5)) for _ in "ab"
    ]
    for _ in range(2):
        (_, alone), (metrics, with_teacher) = (
            t.reinforce(s, RATES, 36) for t, s in zip(trainers, [samples, taught], strict=True)
        )
    torch.testing.assert_close(
        torch.cat([*with_teacher.advantages.values()]), torch.cat([*alone.advantages.values()]) + 1.5
    )
    torch.testing.assert_close(trainers[0].critic.weights(), trainers[1].critic.weights(), atol=0, rtol=0)
    assert metrics.teacher_kl == pytest.approx(-3)


def test_the_kl_penalty_pulls_toward_the_reference_also_where_there_is_no_advantage():
    policy, sample = random_policy(), Sample(branching_samples()[0].segments)
    before = logprobs_of(policy, sample)
    sample = replace(sample, reference_logprobs=before + 1)
    Trainer(policy, OptimizerConfig(), ObjectiveConfig(kl_weight=0.1)).reinforce([sample], RATES, 36)
    assert logprobs_of(policy, sample).sum() > before.sum()


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [("absent", BadInput, "installed: toy-mean"), ("toy-mean", TracelakeError, "for each token")],
)
def test_a_missing_or_misshapen_objective_is_named(name, error, words):
    with pytest.raises(error, match=words):
        gradient_of(random_policy(), branching_samples(), objective=name)


def test_a_diverged_step_is_refused_before_it_touches_the_weights():
    policy = random_policy()
    with pytest.raises(TracelakeError, match="diverged"):
        gradient_of(policy, [Sample(branching_samples()[0].segments, float("inf"))])
    assert all(weight.isfinite().all() for weight in policy.model.parameters())
