import random
from collections import Counter

import pytest
import torch
from small_models import ARCHITECTURES, random_policy

from tracelake.policy.backends.base import Request
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.checkpoints import save_checkpoint


def generate(generator, requests):
    ended = {}
    for request in requests:
        generator.submit(request)
    while len(ended) < len(requests):
        ended |= generator.advance()
    return [ended[request.key] for request in requests]


def watch_shapes(policy):
    shapes = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    return shapes


def plain_logprobs(policy, context, completion, temperature):
    """One unpadded pass with no cache."""
    with torch.no_grad():
        logits = policy.model(torch.tensor([context + completion])).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion].tolist()


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "granite", "bloom"])
def test_ragged_batches_over_several_turns_match_a_plain_forward_pass(architecture):
    policy, rng = random_policy(architecture=architecture), random.Random(0)
    generator = LocalGenerator(policy, "v", 0.6)
    contexts = {str(key): [7] * 40 for key in range(7)}
    for turn in range(4):
        contexts = {key: ids + rng.choices(range(256), k=rng.randint(1, 30)) for key, ids in contexts.items()}
        if turn == 2:
            contexts["3"][45:47] = [1]
            contexts["late"] = [9, 8, 7]
            del contexts["0"]
        requests = [Request(key, ids, rng.randint(1, 40), rng.getrandbits(30)) for key, ids in contexts.items()]
        for request, completion in zip(requests, generate(generator, requests), strict=True):
            expected = plain_logprobs(policy, request.context, completion.ids, 0.6)
            assert completion.logprobs == pytest.approx(expected, abs=1e-4)
            assert len(completion.ids) == request.max_tokens or completion.ids[-1] in policy.chat.stop_ids
            assert generate(LocalGenerator(policy, "v", 0.6), [request])[0].ids == completion.ids
            contexts[request.key] = request.context + completion.ids


def test_the_cache_is_kept_between_turns():
    generator = LocalGenerator(policy := random_policy(), "v", 1.0)
    [first] = generate(generator, [Request("a", [5] * 100, 3, 0)])
    shapes = watch_shapes(policy)
    generate(generator, [Request("a", [5] * 100 + first.ids + [6] * 9, 1, 0)])
    assert shapes == [(10,)]


def test_the_system_prompt_is_read_once_and_each_group_s_task_once():
    generator = LocalGenerator(policy := random_policy(), "v", 1.0)
    shapes = watch_shapes(policy)
    for tasks in ([1, 2], [3]):
        generate(generator, [Request(f"{t}/{n}", [5] * 100 + [t] * 30, 1, n) for t in tasks for n in range(8)])
    assert shapes == [(100 + 2 * 30,), (30,)]


def test_a_long_turn_holds_up_no_short_one_and_ends_under_the_weights_that_began_it(tmp_path):
    old, new = random_policy(), random_policy(seed=1)
    save_checkpoint(new, tmp_path)
    generator = LocalGenerator(random_policy(), "old", 1.0)
    generator.chat.stop_ids = frozenset()
    generator.submit(Request("long", [1, 2], 60, 0))
    generator.submit(Request("short", [1, 3], 20, 0))
    [short] = generator.advance().values()
    generator.switch(tmp_path, "new")
    generator.submit(Request("short", context := [1, 3, *short.ids, 4], 5, 0))
    ended = generator.advance()
    assert [ended[key].version for key in ("long", "short")] == ["old", "new"]
    assert ended["long"].logprobs == pytest.approx(plain_logprobs(old, [1, 2], ended["long"].ids, 1), abs=1e-4)
    assert ended["short"].logprobs == pytest.approx(plain_logprobs(new, context, ended["short"].ids, 1), abs=1e-4)


def test_tokens_are_drawn_with_the_probabilities_that_are_stored():
    completions = generate(
        LocalGenerator(random_policy(), "v", 0.3), [Request(str(n), [1, 2], 1, n) for n in range(3000)]
    )
    counts = Counter((each.ids[0], round(each.logprobs[0], 2)) for each in completions)
    for (_, logprob), count in counts.most_common(3):
        assert count / 3000 == pytest.approx(torch.tensor(logprob).exp().item(), abs=0.03)


def test_temperature_zero_matches_greedy_generate():
    policy = random_policy()
    [completion] = generate(LocalGenerator(policy, "v", 0), [Request("a", [3, 4, 5], 20, 0)])
    expected = policy.model.generate(torch.tensor([[3, 4, 5]]), do_sample=False, max_new_tokens=20)
    assert completion.ids == expected[0, 3:].tolist()
