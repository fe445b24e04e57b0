import threading

import pytest
from playing import logged, play, sql
from running import from_folder, run
from vllm_stand_in import serving

from tracelake.policy.backends.vllm import VllmGenerator
from tracelake.policy.config import VllmConfig
from tracelake.rollout.config import Budget
from tracelake.rollout.model_agent import ModelAgent


@pytest.fixture
def server(toy_model):
    with serving(toy_model) as stand_in:
        yield stand_in


def one_episode(lake, server, toy_model):
    generator = VllmGenerator(VllmConfig(urls=[server.url]), toy_model, "asked", 1.0)
    return play(lake, ModelAgent(generator), budget=Budget(turns=2, tokens_per_turn=8))


@pytest.mark.parametrize("more", [[], ["lora=true", "vllm.weights=adapters"]], ids=["full", "adapters"])
def test_each_version_is_pushed_before_it_is_sampled_from(lake, server, toy_model, monkeypatch, more):
    monkeypatch.setenv("VLLM_API_KEY", "a-key-of-ours")
    run(lake, *from_folder(toy_model), f'vllm.urls=["{server.url}"]', "rl.learning_rate=1e-2", "rl.updates=5", *more)
    assert sql(lake, "SELECT max(sampler_trainer_gap) < 1e-3, max(kl) > 1e-3 FROM updates") == [(True, True)]
    assert sql(lake, "SELECT DISTINCT len(list_distinct(policy_versions)) FROM trajectories") == [(1,)]
    assert len(server.models) == (3 if more else 1)
    assert {key for *_, key in server.exchanges} == {"Bearer a-key-of-ours"}
    assert not any(b"a-key-of-ours" in record.value for record in logged(lake.home.log))


def test_a_paused_server_is_waited_for_and_its_newer_version_is_recorded(lake, server, toy_model):
    server.paused, server.version = True, "newer"
    threading.Timer(0.5, lambda: setattr(server, "paused", False)).start()
    recording = one_episode(lake, server, toy_model)
    assert (recording.first.versions.policy, set(recording.segments()[0].policy_versions)) == ("asked", {"newer"})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"finish_reason": "abort"}, "abort"),
        ({"token_ids": None}, "no token ids"),
        ({"logprobs": {"token_logprobs": []}}, "one log-prob for each token"),
        ({"prompt_token_ids": [1]}, "changed the prompt"),
    ],
)
def test_a_bad_reply_is_an_infrastructure_failure(lake, server, toy_model, change, words):
    server.tamper = lambda choice: choice | change
    ended = one_episode(lake, server, toy_model).ended
    assert (ended.status, ended.reward) == ("failed", None)
    assert words in ended.error
