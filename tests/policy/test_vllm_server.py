import threading
import time

import pytest
from commands import wait_for
from playing import logged, play, sql
from running import from_folder, run
from vllm_stand_in import serving

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.policy.backends import vllm_api, vllm_servers
from tracelake.policy.backends.vllm import VllmGenerator
from tracelake.policy.backends.vllm_servers import VllmServers
from tracelake.policy.config import VllmConfig
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import Budget

ADAPTERS = ["lora=true", "vllm.weights=adapters"]
pytestmark = pytest.mark.usefixtures("no_quality_suites")


@pytest.fixture
def server(toy_model, monkeypatch):
    monkeypatch.setattr(vllm_servers, "WATCH_SECONDS", 0.05)
    with serving(toy_model) as stand_in:
        yield stand_in


def one_episode(lake, server, toy_model, version="asked", **config):
    server.version = version
    generator = VllmGenerator(VllmConfig(urls=[server.url], **config), toy_model, "asked", 1.0)
    return play(lake, ModelAgent(generator), budget=Budget(turns=2, tokens_per_turn=8))


def train(lake, server, toy_model, *more, **options):
    run(lake, *from_folder(toy_model), f'vllm.urls=["{server.url}"]', "rl.learning_rate=1e-2", *more, **options)


@pytest.mark.parametrize("more", [[], ADAPTERS], ids=["full", "adapters"])
def test_each_version_is_pushed_before_it_is_sampled_from_and_after_a_restart(
    lake, server, toy_model, monkeypatch, more
):
    monkeypatch.setenv("VLLM_API_KEY", "a-key-of-ours")
    server.restart_at_turn(40)
    told = []
    train(lake, server, toy_model, "rl.updates=5", *more, progress=lambda text, *_: told.append(text))
    assert any("has them again" in text for text in told)
    assert sql(lake, "SELECT count(*) - count(reward) FROM episodes") == [(0,)]
    assert sql(lake, "SELECT max(sampler_trainer_gap) < 1e-3, max(kl) > 1e-3 FROM updates") == [(True, True)]
    assert sql(lake, "SELECT DISTINCT len(list_distinct(policy_versions)) FROM trajectories") == [(1,)]
    assert len(server.models) == (3 if more else 1)
    assert {key for *_, key in server.exchanges} == {"Bearer a-key-of-ours"}
    assert not any(b"a-key-of-ours" in record.value for record in logged(lake.home.log))


def test_a_paused_server_is_waited_for_and_its_newer_version_is_recorded(lake, server, toy_model):
    server.paused = True
    threading.Timer(0.5, lambda: setattr(server, "paused", False)).start()
    recording = one_episode(lake, server, toy_model, "newer")
    assert (recording.first.versions.policy, set(recording.segments()[0].policy_versions)) == ("asked", {"newer"})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"finish_reason": "abort"}, "abort"),
        ({"token_ids": None}, "no token ids"),
        ({"logprobs": {"token_logprobs": []}}, "one log-prob for each token"),
        ({"prompt_token_ids": [1]}, "changed the prompt"),
        ({"weight_versions": None}, "version of each token"),
        ({"weight_versions": [{"version": "asked", "start": 1, "end": 2}]}, "version of each token"),
    ],
)
def test_a_bad_reply_is_an_infrastructure_failure(lake, server, toy_model, change, words):
    server.tamper = lambda choice: choice | change
    ended = one_episode(lake, server, toy_model).ended
    assert (ended.status, ended.reward) == ("failed", None)
    assert words in ended.error


def test_every_version_of_a_turn_reaches_the_table(lake, server, toy_model):
    def changed_after_a_token(choice):
        spans = [("asked", 0, 1), ("newer", 1, len(choice["token_ids"]))]
        return choice | {"weight_versions": [{"version": v, "start": a, "end": b} for v, a, b in spans]}

    server.tamper = changed_after_a_token
    lengths = [turn.action.completion_tokens for turn in one_episode(lake, server, toy_model).turns]
    expected = [version for length in lengths for version in ["asked"] + ["newer"] * (length - 1)]
    assert "newer" in expected
    assert sql(lake, "SELECT policy_versions FROM trajectories") == [(expected,)]


def test_turns_of_a_servers_first_weights_are_never_recorded(lake, server, toy_model):
    recording = one_episode(lake, server, toy_model, "default", timeout_seconds=0.5)
    assert (recording.turns, recording.ended.reward) == ([], None)
    assert "has restarted" in recording.ended.error


@pytest.mark.parametrize(("dev_mode", "dtype"), [(True, "bfloat16"), (False, "unknown")])
def test_turns_have_the_servers_dtype_and_end_at_its_limit(lake, server, toy_model, dev_mode, dtype):
    server.max_model_len = one_episode(lake, server, toy_model).turns[0].action.prompt_tokens + 1
    server.dtype, server.dev_mode = "bfloat16", dev_mode
    recording = one_episode(lake, server, toy_model, "default", weights="adapters")
    [turn] = recording.turns
    assert (turn.action.tokens.dtype, turn.action.completion_tokens) == (dtype, 1)
    assert recording.ended.status == "truncated"


@pytest.mark.parametrize(
    ("state", "more", "words"),
    [
        ({}, ["vllm.model=other"], "serves 'policy'"),
        ({}, ["rl.temperature=0.001"], "0.01 to 2"),
        ({"dev_mode": False}, [], "VLLM_SERVER_DEV_MODE=1"),
        ({"logprobs_mode": "raw_logprobs"}, [], "--logprobs-mode processed_logprobs"),
        ({"version": "reloaded"}, ADAPTERS, "not this run's"),
        ({"unanswered": 1}, [], "could not be reached"),
    ],
)
def test_an_unfit_server_is_refused_before_a_run_begins(lake, server, toy_model, state, more, words):
    vars(server).update(state)
    with pytest.raises(TracelakeError, match=words):
        train(lake, server, toy_model, *more)
    assert not logged(lake.home.log)


def test_servers_of_two_dtypes_are_refused(server, toy_model):
    with serving(toy_model) as other, pytest.raises(BadInput, match="one dtype"):
        other.dtype = "bfloat16"
        VllmServers(VllmConfig(urls=[server.url, other.url]), 2, print)


def test_nothing_is_learned_from_another_runs_weights(lake, server, toy_model):
    server.before = lambda route, _: route == "/v1/completions" and setattr(server, "version", "theirs")
    with pytest.raises(TracelakeError, match="'theirs', which are not this run's"):
        train(lake, server, toy_model)
    assert not any(b"update.committed" in record.value for record in logged(lake.home.log))


def test_a_restart_during_a_push_does_not_give_the_first_weights_its_name(server, toy_model):
    def restart_after_the_first_reload(*_):
        if server.exchanges[-1][0] == "/collective_rpc":
            server.restart()
            server.before = lambda *_: None

    servers, first = VllmServers(VllmConfig(urls=[server.url]), 2, print), server.models["policy"]
    server.before = restart_after_the_first_reload
    servers.push(toy_model, "pushed")
    assert (server.version, server.paused, server.models["policy"] is first) == ("pushed", False, False)


def test_a_push_outlasts_a_server_that_stops_without_answering(server, toy_model, monkeypatch):
    def stop_and_restart(route, _):
        if route == "/health" and server.exchanges[-1][0] == "/weight_info":
            server.restart(unanswered=1)

    monkeypatch.setattr(vllm_api, "WATCH_SECONDS", 0.05)
    servers = VllmServers(VllmConfig(urls=[server.url], timeout_seconds=20), 2, print)
    answer = server.answer

    def stop_after_the_checks(route, body):
        reply = answer(route, body)
        server.stopping |= route.startswith("/server_info") and server.starts == 1
        return reply

    server.answer, server.before = stop_after_the_checks, stop_and_restart
    servers.push(toy_model, "pushed")
    assert (server.starts, server.version, server.paused) == (2, "pushed", False)


@pytest.mark.parametrize("fault", ["dtype", "checkpoint"])
def test_weights_are_not_given_again_if_the_server_or_the_checkpoint_has_changed(server, toy_model, fault):
    def verify():
        if fault == "checkpoint":
            raise TracelakeError("the checkpoint is damaged")

    told = []
    servers = VllmServers(VllmConfig(urls=[server.url]), 2, told.append)
    servers.push(toy_model, "pushed", verify)
    server.restart()
    server.dtype = "bfloat16" if fault == "dtype" else "float32"
    with servers.watched():
        wait_for(lambda: told, 10)
        time.sleep(0.2)
    assert (len(told), fault in told[0], server.version) == (1, True, "default")
