"""What tracelake needs of a vLLM server. It is asked of the stand-in, or of the server at CONTRACT_VLLM_URL.

That server must be freshly started as docs/cluster.md says, for both full weights and adapters, on a model that this
process can load too. Its weights are changed, and put back.
"""

import json
import os
from contextlib import ExitStack
from pathlib import Path

import peft
import pytest
import torch
from small_models import random_policy
from transformers import AutoModelForCausalLM
from vllm_stand_in import serving

from tracelake.core.errors import BadInput
from tracelake.policy.backends.base import Request
from tracelake.policy.backends.remote import Refused
from tracelake.policy.backends.vllm import VllmGenerator
from tracelake.policy.backends.vllm_api import FIRST_WEIGHTS, NotReady, servers_of
from tracelake.policy.backends.vllm_servers import VllmServers
from tracelake.policy.checkpoints import save_checkpoint
from tracelake.policy.config import VllmConfig
from tracelake.policy.model import Policy

# Long enough to fill blocks of the prefix cache, which new weights must not find again.
PROMPT = [3 + (7 * place) % 200 for place in range(300)]


class Subject:
    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        [self.server] = servers_of(self.config("full"))
        [card] = [each for each in json.loads(self.server.call("v1/models"))["data"] if each["id"] == "policy"]
        self.root, self.start = card["root"], folder / "start"
        save_checkpoint(Policy.load(self.root, "cpu"), self.start)
        self.tolerance = 1e-3 if self.server.traits().dtype == "float32" else 0.25

    def config(self, weights, **more):
        return VllmConfig(urls=[self.url], weights=weights, timeout_seconds=120, **more)

    def changed(self, name, **lora):
        """Other weights, or with settings for PEFT an adapter. Returns the folder and the model."""
        policy = Policy.load(str(self.start), "cpu")
        torch.manual_seed(sum(name.encode()))
        if lora:
            policy.model = peft.get_peft_model(policy.model, peft.LoraConfig(task_type="CAUSAL_LM", **lora)).eval()
        for weight in policy.model.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) * (0.1 if lora else 0.05)
        save_checkpoint(policy, self.folder / name, base=self.start)
        return self.folder / name, policy.model

    def generator(self, weights="adapters", folder=None, version="start", temperature=1.0):
        return VllmGenerator(self.config(weights), folder or self.start, version, temperature)

    def put_back(self):
        self.server.call("pause?mode=wait&clear_cache=true", {})
        if self.server.weight_version() != FIRST_WEIGHTS:
            self.server.call("collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": self.root}})
            self.server.call("update_weight_version", {"new_version": FIRST_WEIGHTS})
        self.server.call("resume", {})
        for name in self.server.adapters():
            self.server.call("v1/unload_lora_adapter", {"lora_name": name})


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    with ExitStack() as cleanup:
        if not (url := os.environ.get("CONTRACT_VLLM_URL")):
            save_checkpoint(random_policy(), folder / "served")
            url = cleanup.enter_context(serving(folder / "served")).url
        yield Subject(url, folder)


@pytest.fixture
def vllm(subject):
    yield subject
    subject.put_back()


def sample(generator, *, context=PROMPT, max_tokens=12, seed=0):
    generator.submit(Request("episode", context, max_tokens, seed))
    while not (ended := generator.advance()):
        pass
    return ended["episode"]


@torch.inference_mode()
def scores(model, completion, temperature=1.0):
    logits = model(input_ids=torch.tensor([PROMPT + completion.ids])).logits[0, len(PROMPT) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def gap(model, completion, temperature=1.0):
    ours = scores(model, completion, temperature).gather(1, torch.tensor(completion.ids)[:, None])[:, 0]
    return float((ours - torch.tensor(completion.logprobs)).abs().max())


def model_in(folder: Path):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_logprobs_are_those_of_transformers_at_the_sampling_temperature(vllm, temperature):
    completion = sample(vllm.generator(temperature=temperature))
    assert gap(model_in(vllm.start), completion, temperature) < vllm.tolerance


def test_a_temperature_of_0_takes_the_likeliest_tokens_and_gives_their_plain_logprobs(vllm):
    completion, model = sample(vllm.generator(temperature=0.0)), model_in(vllm.start)
    best = scores(model, completion).max(-1).values.tolist()
    assert completion.logprobs == pytest.approx(best, abs=vllm.tolerance)


def test_a_seed_fixes_the_turn(vllm):
    generator = vllm.generator(temperature=2.0)
    first, again, other = ([sample(generator, seed=seed - n).ids for n in range(3)] for seed in (2**52, 2**52, 9))
    assert first == again != other


def test_a_stop_token_ends_the_turn_and_is_part_of_it(vllm):
    generator = vllm.generator(temperature=2.0)
    seed, whole = next((n, ids) for n in range(20) if len(ids := sample(generator, seed=n).ids) > 4)
    generator.chat.stop_ids = {*generator.chat.stop_ids, whole[3]}
    assert sample(generator, seed=seed).ids == whole[: whole.index(whole[3]) + 1]


def test_the_context_limit_is_the_servers_to_the_token(vllm):
    generator, limit = vllm.generator(), vllm.server.traits().context_limit
    assert generator.context_limit == limit
    assert len(sample(generator, context=[5] * (limit - 1), max_tokens=9).ids) == 1
    assert sample(generator, context=[5] * limit, max_tokens=1).status == 400


def test_a_temperature_above_2_is_refused(vllm):
    with pytest.raises(Refused, match=r"400.*temperature"):
        vllm.server.call("v1/completions", {"model": "policy", "prompt": PROMPT, "temperature": 2.01})


def test_the_server_tells_its_models_name_and_its_dtype(vllm):
    assert vllm.generator().dtype in ("float32", "bfloat16", "float16")
    with pytest.raises(BadInput, match=r"vllm.model is 'other', but .* serves 'policy'"):
        VllmServers(vllm.config("full", model="other"), 2, print)


def test_full_weights_replace_the_last_ones_and_each_turn_names_them(vllm):
    assert vllm.server.weight_version() == FIRST_WEIGHTS
    servers, last = VllmServers(vllm.config("full"), 2, print), model_in(vllm.start)
    generator = vllm.generator("full")
    for name in ("first", "second"):
        folder, model = vllm.changed(name)
        servers.push(folder, name)
        completion = sample(generator)
        assert (completion.version, completion.later_versions, vllm.server.weight_version()) == (name, {}, name)
        assert gap(model, completion) < vllm.tolerance < gap(last, completion)
        last = model


def test_adapters_of_all_or_the_upper_layers_are_served_side_by_side_until_unloaded(vllm):
    base, servers = model_in(vllm.start), VllmServers(vllm.config("adapters"), 2, print)
    layers = base.config.get_text_config().num_hidden_layers
    names = sorted(
        {name.rpartition(".")[2] for name, each in base.model.named_modules() if type(each) is torch.nn.Linear}
    )
    adapters = {
        "all": vllm.changed("all", target_modules="all-linear", lora_alpha=16),
        "upper": vllm.changed("upper", target_modules=names, layers_to_transform=[layers - 1], lora_alpha=32),
    }
    for name, (folder, _) in adapters.items():
        servers.push(folder, name)
    for name, (folder, model) in adapters.items():
        completion = sample(vllm.generator(folder=folder, version=name))
        assert completion.version == name
        assert gap(model, completion) < vllm.tolerance < gap(base, completion)
    servers.push(adapters["upper"][0], "third")
    assert vllm.server.adapters() == {"upper", "third"}
    with pytest.raises(Refused) as refusal:
        vllm.server.call("v1/completions", {"model": "all", "prompt": PROMPT, "max_tokens": 1})
    assert refusal.value.status == 404


def test_a_paused_server_says_so_and_takes_no_turn(vllm):
    vllm.server.call("pause?mode=wait", {})
    assert vllm.server.is_paused()
    with pytest.raises(NotReady, match="503"):
        vllm.server.call("v1/completions", {"model": "policy", "prompt": PROMPT, "max_tokens": 1})
    vllm.server.call("resume", {})
    assert not vllm.server.is_paused()
