"""Sampler and trainer against plain Transformers, on architectures that each have a way of going wrong."""

import random

import pytest
import torch
import transformers
from small_models import HERMES, byte_tokenizer

from tracelake.core.errors import BadInput
from tracelake.learner.config import OptimizerConfig
from tracelake.learner.network.fused_head import FusedLogprobs
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.learner.trainer import Trainer
from tracelake.policy.backends import local
from tracelake.policy.backends.base import Request
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.config import LoraConfig
from tracelake.policy.model import Policy
from tracelake.stream.episode_record import Segment
from tracelake.training.stages.gaps import check_logprobs

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
# Wide enough for packed weights, and for attention without gathering.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 2, "initializer_range": 0.05}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
MODELS = {
    "wide llama": ("fused", "llama", WIDE),
    "llama with a stray window": ("fused", "llama", GROUPED | {"sliding_window": 16}),
    "phimoe": ("padded", "phimoe", GROUPED | EXPERTS | {"sliding_window": 16, "num_experts_per_tok": 2}),
    "qwen2": ("fused", "qwen2", GROUPED),
    "qwen3": ("fused", "qwen3", GROUPED),
    "mistral": ("fused", "mistral", WIDE | {"sliding_window": 16}),
    "gemma2": ("stock", "gemma2", GROUPED | {"sliding_window": 16, "attn_logit_softcapping": 0.1}),
    "granite": ("stock", "granite", {"logits_scaling": 3.0, "pad_token_id": 0}),
    "phi3": ("stock", "phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 60}),
    "llama4": ("alone", "llama4_text", GROUPED | EXPERTS | {"floor_scale": 16, "no_rope_layers": [1, 0]}),
    "gpt-oss": ("padded", "gpt_oss", GROUPED | EXPERTS | {"sliding_window": 16}),
    "qwen3.5": ("padded", "qwen3_5_text", GROUPED | {"layer_types": ["linear_attention", "full_attention"]}),
}
MODELS["qwen3.5"][2].update(
    linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2
)


def policy_of(name, lora=None):
    tokenizer, (_, kind, more) = byte_tokenizer(HERMES), MODELS[name]
    ids = {"vocab_size": len(tokenizer), "eos_token_id": 257, "bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | ids | {"initializer_range": 0.2} | more)
    policy = Policy(transformers.AutoModelForCausalLM.from_config(config), tokenizer, "cpu")
    for key, weight in policy.model.named_parameters():
        if "norm" in key or "bias" in key:
            weight.data += 0.2 * torch.randn_like(weight)
    if lora:
        policy.add_lora(lora, 0)
        for weight in (weight for key, weight in policy.model.named_parameters() if "lora_B" in key):
            weight.data.normal_(std=0.02)
    return policy


def episodes(generator, opening=30):
    """Three groups of two, whose attempts are told the same at first."""
    rng, segments = random.Random(0), [Segment() for _ in range(6)]
    for turn in range(3):
        told = [rng.choices(range(256), k=rng.randint(1, 20)) for _ in segments]
        for key, segment in enumerate(segments):
            segment.extend(told[key] if turn else [7] * opening + told[key // 2], [])
            generator.submit(Request(str(key), list(segment.token_ids), 2 + key // 2 * 3, 10 * key + turn))
        while ended := generator.advance():
            for key, completion in ended.items():
                segments[int(key)].extend([], completion.ids)
                segments[int(key)].logprobs += completion.logprobs
    return Sample(segments)


def plain_logprobs(policy, sample):
    """Each token from a pass of its own over what came before it."""
    places = [(each.token_ids, place) for each in sample.segments for place, on in enumerate(each.action_mask) if on]
    return torch.stack([policy.plain_logits(ids[:place])[-1].log_softmax(-1)[ids[place]] for ids, place in places])


def watch_tokens(policy):
    counts = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
    return counts


@pytest.mark.parametrize("name", MODELS)
def test_sampler_and_trainer_give_the_logprobs_of_plain_transformers(name):
    policy = policy_of(name)
    sample = episodes(LocalGenerator(policy, "v", 1.0))
    assert policy.decoder == MODELS[name][0]
    plain = plain_logprobs(policy, sample)
    torch.testing.assert_close(sample.behaviour_logprobs, plain, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        Scorer(policy, OptimizerConfig(), 1).logprobs([sample])[sample], plain, atol=1e-3, rtol=0
    )
    check_logprobs(policy, name)


def test_a_model_whose_logprobs_depend_on_the_pass_is_refused_by_name():
    policy = policy_of("granite")
    policy.model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * hidden.shape[1] ** 0.5)
    with pytest.raises(BadInput, match=r"'odd' cannot be trained: the sampler's log-probs"):
        check_logprobs(policy, "odd")


@pytest.mark.parametrize("name", ["wide llama", "gemma2"])
def test_a_small_cache_and_short_passes_change_no_token(name, monkeypatch):
    policy = policy_of(name)
    expected = episodes(LocalGenerator(policy, "v", 1.0), opening=230)
    monkeypatch.setattr("tracelake.policy.backends.flat_decoder._PASS_TOKENS", 24)
    monkeypatch.setattr("tracelake.policy.backends.kv_cache._MAPPED_FROM_BYTES", 1)
    for cache_bytes in (1, 2_500_000, None):
        found = episodes(generator := LocalGenerator(policy, "v", 1.0, cache_bytes=cache_bytes), opening=230)
        assert [each.token_ids for each in found.segments] == [each.token_ids for each in expected.segments]
        pools = generator._decoder._cache.pools
        assert len(pools[0]) == 1 or sum(each.nbytes for each in pools) <= (cache_bytes or 2**40)


@pytest.mark.parametrize("name", ["wide llama", "qwen3", "gemma2"])
def test_drafts_save_passes_and_change_no_token(name, monkeypatch):
    policy = policy_of(name)
    passes = watch_tokens(policy)
    expected = episodes(LocalGenerator(policy, "v", 1.0))
    monkeypatch.setattr(local, "_DRAFTS_FROM_WEIGHTS", 0)
    generator, undrafted = LocalGenerator(policy, "v", 1.0), len(passes)
    generator.expect((each.token_ids[:30], each.token_ids[30:]) for each in expected.segments)
    found = episodes(generator)
    assert len(passes) - undrafted < undrafted / 2
    assert [each.token_ids for each in found.segments] == [each.token_ids for each in expected.segments]
    torch.testing.assert_close(found.behaviour_logprobs, expected.behaviour_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "layers"), [("wide llama", 1), ("qwen2", None), ("qwen3", 1), ("mistral", 2)])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.2)])
def test_the_fused_trainer_has_the_gradient_of_peft(name, layers, precision, tolerance):
    policy, found = policy_of(name, LoraConfig(rank=2, alpha=4, layers=layers)), []
    sample = episodes(LocalGenerator(policy, "v", 1.0), opening=140)
    weights = [each for each in policy.model.parameters() if each.requires_grad]
    assert len(weights) == 14 * (layers or 2)
    trainer = Trainer(policy, OptimizerConfig(precision=precision, max_gradient_norm=1e9), None)
    assert isinstance(trainer.actor._head, FusedLogprobs)
    trainer.actor.optimizer.register_step_pre_hook(
        lambda *_: found.append(torch.cat([w.grad.flatten() for w in weights]))
    )
    # The second step has other weights to merge, and the lower layers' outputs kept.
    for _ in range(2):
        loss = 0
        for each in sample.segments:
            ids = torch.tensor(each.token_ids)
            logprobs = policy.model(ids[None]).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            loss -= logprobs[each.action_mask[1:]].sum() / sample.action_count
        expected = torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])
        trainer.imitate([sample], [1e-2])
        assert torch.dist(found[-1], expected) < tolerance * expected.norm()


def test_weights_in_bfloat16_sample_and_have_a_version():
    policy = policy_of("wide llama")
    whole = policy.external_version()
    policy.model = policy.model.bfloat16()
    sample = episodes(generator := LocalGenerator(policy, policy.external_version(), 1.0, "bfloat16"))
    assert (generator.dtype, policy.decoder) == ("bfloat16", "fused") and generator.version != whole
    assert (sample.behaviour_logprobs - plain_logprobs(policy, sample)).abs().mean() < 0.03


def test_adapting_more_layers_than_there_are_is_refused():
    with pytest.raises(BadInput, match="has 2 layers"):
        policy_of("qwen2", LoraConfig(layers=3))
