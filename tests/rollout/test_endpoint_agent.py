import json

import pytest
from commands import as_json, tracelake
from model_server import complete, serving_model
from playing import logged, play, sql
from running import quietly

from tracelake.experiment.export import export_model
from tracelake.experiment.runner import Runner
from tracelake.experiment.standalone import evaluation_config
from tracelake.lakehouse.materializer import catch_up
from tracelake.policy.backends import endpoint
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.backends.remote import Refused
from tracelake.policy.chat.tool_calls import schemas
from tracelake.policy.config import EndpointConfig
from tracelake.rollout.endpoint_agent import EndpointAgent
from tracelake.rollout.model_agent import ModelAgent
from tracelake.stream.episode_events import ToolCall


def assert_an_ordinary_loop_plays_the_same_episode(url, model, recording):
    messages = [each.model_dump() for each in recording.started.messages]
    for turn in recording.turns:
        reply = complete(url, model=str(model), messages=messages, tools=schemas(recording.started.tools))
        [call] = (message := reply["choices"][0]["message"])["tool_calls"]
        assert (ToolCall(tool=call["function"]["name"], arguments=call["function"]["arguments"]),) == turn.action.calls
        assert reply["usage"]["prompt_tokens"] == turn.action.prompt_tokens
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": turn.observations[0].text}]
    assert len(messages) == 6


def test_a_real_server_gives_the_same_episodes_as_the_checkpoint_that_it_serves(lake, toy_model, tmp_path):
    catch_up(lake)
    export_model(lake, str(toy_model), out := tmp_path / "export")
    with serving_model(out, tmp_path) as url:
        name, options = f"{url}#{out}", ["--env=toy", "--tasks=3", "--set=budget={turns=3,tokens_per_turn=12}"]
        key = {"TRACELAKE_ENDPOINT_KEY": "a-key-of-ours"}
        found = as_json(lake.home.path, "eval", name, "--against", toy_model, *options, **key)
        query = """SELECT list((tool, arguments) ORDER BY task_id, step) FROM steps JOIN episodes USING (episode_id)
                   GROUP BY source"""
        (served,), (local,) = sql(lake, query)
        recording = play(lake, ModelAgent(open_generator(toy_model, "toy", 0, device="cpu")))
        assert_an_ordinary_loop_plays_the_same_episode(url, out, recording)
    assert served == local and len(served) == 6
    assert found["checks"]["contamination"]["status"] == "not_run"
    assert not any(b"a-key-of-ours" in record.value for record in logged(lake.home.log))
    assert "could not be reached" in tracelake(lake.home.path, "eval", name, "--env=toy", "--tasks=1", exits=1).stderr


def with_replies(lake, monkeypatch, *replies):
    sent, waiting = [], list(replies)

    def ask(_, __, body, *___):
        sent.append(json.loads(json.dumps(body)))
        if isinstance(reply := waiting.pop(0), Exception):
            raise reply
        return json.dumps({"choices": [{"message": reply}]})

    monkeypatch.setattr(endpoint, "ask", ask)
    return play(lake, EndpointAgent(EndpointConfig(url="http://127.0.0.1/v1", model="m"), 0)), sent


def calling(*calls):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]}


def test_each_result_answers_its_call_and_a_full_context_is_graded(lake, monkeypatch):
    first = calling(("put", "{oops"), ("put", '{"path": "work/answer", "text": "done"}'))
    recording, sent = with_replies(lake, monkeypatch, first, Refused("x answered 400: maximum context length is 9"))
    asked, *results = sent[1]["messages"][2:]
    assert [each["id"] for each in asked["tool_calls"]] == [each["tool_call_id"] for each in results]
    assert asked["tool_calls"][0]["function"]["arguments"] == "{}"
    assert (recording.ended.stop_reason, recording.ended.reward) == ("context_limit", 0.8)


@pytest.mark.parametrize("reply", [Refused("x answered 500: down"), "not a message"])
def test_a_fault_of_the_server_earns_no_reward(lake, monkeypatch, reply):
    ended = with_replies(lake, monkeypatch, reply)[0].ended
    assert (ended.status, ended.reward) == ("failed", None)


@pytest.mark.parametrize(
    ("against", "its_own", "sent"),
    [("other/v1#b", None, None), ("other/v1#b", "second", "second"), ("v1#b", "second", "first")],
)
def test_a_key_goes_only_to_its_own_endpoint(lake, monkeypatch, against, its_own, sent):
    keys = {}

    def ask(_, __, body, key, *___):
        keys[body["model"]] = key
        return json.dumps({"choices": [{"message": {"content": "No."}}]})

    monkeypatch.setattr(endpoint, "ask", ask)
    monkeypatch.setenv("TRACELAKE_ENDPOINT_KEY", "first")
    if its_own:
        monkeypatch.setenv("TRACELAKE_AGAINST_KEY", its_own)
    runner, names = Runner(lake, quietly), ["http://127.0.0.1/v1#a", f"http://127.0.0.1/{against}"]
    runner.evaluate("both", evaluation_config(runner.lake, names, ["environment=toy", "evaluation.tasks=1"]), names)
    assert keys == {"a": "first", "b": sent}
