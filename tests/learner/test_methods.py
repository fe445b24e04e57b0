"""Reference figures for the formulas, as lists of each episode's action tokens."""

import pytest
import torch

from tracelake.evaluation.rates import wilson
from tracelake.learner.config import ObjectiveConfig
from tracelake.learner.methods import distillation, off_policy, ppo, sao
from tracelake.learner.methods.grpo import Baseline, overlong_penalty
from tracelake.learner.methods.tokens import Tokens, effective_sample_share, episode_scales, kl_estimate
from tracelake.learner.objectives import load_objective
from tracelake.replay.buffer.priorities import draw_weights, probabilities
from tracelake.replay.buffer.sampler import replay_count
from tracelake.training.stages.group_queue import startable

COUNTS = [6, 6, 2]
LOGPROBS = [-1.0, -0.5, -2.0, -0.4, -3.0, -0.8, -0.7, -0.6, -1.5, -0.3, -2.5, -1.1, -0.9, -1.2]
OLD = [-1.1, -0.72, -1.5, -0.9, -2.9, -0.8, -0.6, -1.0, -1.1, -0.35, -2.4, -1.32, -1.0, -1.0]
BEHAVIOUR = [-1.1, -1.0, -1.4, -2.0, -1.0, -2.8, -0.5, -1.5, -0.9, -2.3, -0.7, -2.7, -0.9, -1.0]
ADVANTAGES = [1.0, 0.8, 0.5, 1.2, 0.6, 0.4, -0.5, -1.0, -0.7, -0.3, -0.9, -0.4, 0.25, -0.25]
# The gradients are in millionths.
CASES = [
    ("ppo_clip", {}, -0.049324, 3, "-78941 0 -21662 0 -38779 -28571 32316 106559 0 22527 58168 35602 -19735 14620"),
    (
        "ppo_clip",
        {"clip_high": 0.28},
        -0.058814,
        2,
        "-78941 -71204 -21662 0 -38779 -28571 32316 106559 0 22527 58168 35602 -19735 14620",
    ),
    (
        "ppo_clip",
        {"reduction": "episode_mean"},
        -0.04632,
        3,
        "-61398 0 -16848 0 -30161 -22222 25134 82879 0 17521 45242 27691 -46049 34114",
    ),
    (
        "ppo_clip",
        {"reduction": "constant"},
        -0.028772,
        3,
        "-46049 0 -12636 0 -22621 -16667 18851 62159 0 13141 33931 20768 -11512 8528",
    ),
    (
        "truncated_is",
        {},
        0.045837,
        0,
        "-78941 -94213 -19600 -171429 -5800 -57143 29240 142857 27441 42857 10626 57143 -17857 14620",
    ),
    ("decoupled_ppo", {}, -0.096604, 3, "-78941 0 -19600 0 -5800 -57143 29240 175686 0 45054 10626 71204 -17857 14620"),
    ("band", {"band": (0.7, 6)}, 0.012846, 6, "-78941 -94213 0 -424546 0 0 29240 175686 0 0 0 141515 -17857 14620"),
    ("band", {"band": (0.2, 4)}, -0.003266, 6, "-78941 -94213 -19600 0 0 0 29240 175686 27441 0 0 0 -17857 14620"),
]


def close(expected):
    return pytest.approx(expected, abs=1e-6)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def loss_and_gradient(losses, logprobs, counts, reduction="token_mean"):
    scales = tensor(episode_scales(counts, reduction, 8)).repeat_interleave(torch.tensor(counts))
    loss = (losses * scales).sum()
    return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()


@pytest.mark.parametrize(("name", "settings", "loss", "clipped", "gradient"), CASES)
def test_policy_losses(name, settings, loss, clipped, gradient):
    logprobs, config = tensor(LOGPROBS).requires_grad_(), ObjectiveConfig(correction=name, **settings)
    tokens = Tokens(logprobs, tensor(OLD), tensor(BEHAVIOUR), tensor(ADVANTAGES))
    result = load_objective(config)(tokens, config)
    expected = close(loss), close([int(each) / 1e6 for each in gradient.split()])
    assert loss_and_gradient(result.losses, logprobs, COUNTS, config.reduction) == expected
    assert (0 if result.clipped is None else result.clipped.sum()) == clipped


def test_the_edge_of_the_band_is_outside():
    logprobs, config = tensor([-1.0, -0.5]).requires_grad_(), ObjectiveConfig().model_copy(update={"band": (1, 4)})
    result = sao.band(Tokens(logprobs, logprobs, tensor([-1, -1]), tensor([1, 1])), config)
    assert loss_and_gradient(result.losses, logprobs, [2]) == (close(0.41218), close([0, -0.824361]))


def test_topr():
    logprobs, counts = tensor([-2.0, -1.5, -0.5, -1.0, -2.0, -0.3, -0.4, -0.9]).requires_grad_(), [3, 3, 2]
    behaviour, repeats = tensor([-1.0, -1.0, -0.5, -0.5, -1.4, -0.6, -1.0, -0.8]), torch.tensor(counts)
    sums = torch.stack([each.sum() for each in (logprobs.detach() - behaviour).split(counts)])
    advantages = tensor([1, -1, -0.5]).repeat_interleave(repeats)
    tokens = Tokens(logprobs, logprobs, behaviour, advantages, sums.repeat_interleave(repeats))
    expected = close(0.171357), close([-0.111111] * 3 + [0.049925] * 3 + [0.083333] * 2)
    losses = off_policy.topr(tokens, ObjectiveConfig()).losses
    assert loss_and_gradient(losses, logprobs, counts, "episode_mean") == expected


VALUES = [0.5, 0.6, 0.2, 0.4]


@pytest.mark.parametrize(
    ("estimate", "advantages", "targets"),
    [
        (ppo.gae(VALUES, 1, 1, 1), [0.5, 0.4, 0.8, 0.6], [1, 1, 1, 1]),
        (ppo.gae(VALUES, 1, 1, 0.5), [0.025, -0.15, 0.5, 0.6], [0.525, 0.45, 0.7, 1]),
        (ppo.gae(VALUES, 1, 0.9, 0.95), [0.17288, 0.155415, 0.673, 0.6], [0.67288, 0.755415, 0.873, 1]),
        (ppo.gae(VALUES, 0.7, 1, 0.5), [-0.0125, -0.225, 0.35, 0.3], [0.4875, 0.375, 0.55, 0.7]),
        (sao.length_adaptive_gae(VALUES, 1, 1, 1.5, 1), [0.252778, 0.183333, 0.7, 0.6], [1, 1, 1, 1]),
        (off_policy.vtrace(VALUES, 1, [2, 0.5, 1, 0.8], 1, 1, 1), [0.24, 0.14, 0.68, 0.48], [0.74, 0.74, 0.88, 0.88]),
        (
            off_policy.vtrace(VALUES, 1, [2, 0.5, 1.2, 0.8], 0.9, 1.5, 1),
            [0.15558, 0.0708, 0.7104, 0.48],
            [0.62372, 0.6708, 0.824, 0.88],
        ),
    ],
)
def test_critic_estimates(estimate, advantages, targets):
    assert (estimate.advantages, estimate.targets) == (close(advantages), close(targets))


def test_value_loss():
    values = tensor(VALUES).requires_grad_()
    expected = close(0.17625), close([-0.125, -0.1, -0.2, -0.15])
    assert loss_and_gradient(ppo.value_losses(values, tensor([1] * 4)), values, [4]) == expected


def test_whitening():
    assert ppo.whiten(tensor([0.5, 0.4, 0.8, 0.6, -0.3])).tolist() == close([0.239046, 0, 0.956183, 0.478091, -1.67332])


@pytest.mark.parametrize("values", [[0.8] * 40, [0.8] * 39 + [0.80000007], [-1234.5] * 7])
def test_whitening_finds_no_signal_in_equal_advantages(values):
    assert not ppo.whiten(torch.tensor(values)).any()


def test_the_overlong_penalty():
    assert [overlong_penalty(length, 100, 20) for length in (50, 80, 85, 100, 120)] == [0, 0, 0.25, 1, 1]


@pytest.mark.parametrize(("task", "weight", "expected"), [(0, 1, [0.6, -1.5, 0]), (0.5, 0.1, [0.56, 0.35, 0.5])])
def test_distillation(task, weight, expected):
    taught = distillation.teacher_advantages(tensor([-1, -0.2, -2]), tensor([-0.4, -1.7, -2]), weight)
    assert (task + taught).tolist() == close(expected)


@pytest.mark.parametrize(
    ("priorities", "alpha", "beta", "chances", "weights"),
    [
        ([1.5, 0.5, 0.5, 0.01], 0.6, 0.4, [0.479839, 0.248212, 0.248212, 0.023738], [0.300426, 0.391063, 0.391063, 1]),
        ([4, 2, 1, 1], 1, 1, [0.5, 0.25, 0.125, 0.125], [0.25, 0.5, 1, 1]),
    ],
)
def test_prioritised_sampling(priorities, alpha, beta, chances, weights):
    found = probabilities(priorities, alpha)
    assert (found, draw_weights(found, beta)) == (close(chances), close(weights))


@pytest.mark.parametrize(
    ("slots", "bound", "version", "accepted", "running", "capacity"),
    [
        (64, 2, 0, 0, 0, 24),
        (64, 2, 3, 36, 7, 5),
        (10, 2, 3, 24, 7, 3),
        (64, 0, 1, 12, 4, 0),
        (64, 0, 1, 16, 3, 0),
        (64, 2, 100, 800, 0, 24),
    ],
)
def test_admission(slots, bound, version, accepted, running, capacity):
    assert min(slots - running, startable(bound, 8, accepted + running - version * 8)) == capacity


def test_kl():
    logprobs = tensor([-1.0, -0.5, -2.0]).requires_grad_()
    losses = kl_estimate(logprobs, tensor([-1.2, -0.5, -1.0]))
    assert loss_and_gradient(losses, logprobs, [3]) == (close(0.245671), close([0.060423, 0, -0.572761]))


@pytest.mark.parametrize(
    ("rewards", "divide", "expected"),
    [
        ([1, 0, 0, 0], True, [1.5, -0.5, -0.5, -0.5]),
        ([0.9, 0.2, 0.5, 0.5, 0], True, [1.403293, -0.643176, 0.233882, 0.233882, -1.227881]),
        ([1, 0, 0, 0], False, [0.75, -0.25, -0.25, -0.25]),
        ([1, None, 0, 0], True, [1.154701, -0.57735, -0.57735]),
    ],
)
def test_group_advantages(rewards, divide, expected):
    baseline = Baseline.of(rewards)
    assert [baseline.advantage(each, divide_by_std=divide) for each in rewards if each is not None] == close(expected)


def test_equal_rewards_give_exactly_zero_and_one_reward_gives_no_baseline():
    assert Baseline.of([0.1, 0.1, 0.1]).advantage(0.1) == Baseline.of([1, 1, None, 1]).advantage(1) == 0
    assert Baseline.of([None, 1, None, None]) is None


def test_a_stored_baseline():
    assert [Baseline(mean, 0.5).advantage(1) for mean in (0.25, 0.75)] == close([1.5, 0.5])


def test_effective_sample_size():
    shares = [effective_sample_share(tensor(each)) for each in ([2, 0.5, 1, 0.8], [100, 1, 1, 1])]
    assert shares == close([0.784805, 0.265145])


def test_replay_counts():
    assert [replay_count(16, 0.25, 100), replay_count(10, 0.25, 100), replay_count(16, 0.25, 1)] == [4, 2, 1]


@pytest.mark.parametrize(
    ("successes", "trials", "interval"),
    [(3, 10, (0.107791, 0.603222)), (0, 20, (0, 0.161125)), (20, 20, (0.838875, 1)), (149, 500, (0.259573, 0.339507))],
)
def test_wilson(successes, trials, interval):
    assert wilson(successes, trials) == close(interval)
