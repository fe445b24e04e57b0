import json
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from commands import as_json, environment, tracelake, wait_for
from playing import logged, play, sql

from tracelake.policy import endpoint
from tracelake.policy.backends.remote import Refused
from tracelake.policy.config import EndpointConfig
from tracelake.rollout.endpoint_agent import EndpointAgent


def test_a_real_server_gives_the_same_episodes_as_the_checkpoint_that_it_serves(lake, toy_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", toy_model, "--host=127.0.0.1", f"--port={port}"]
    variables = environment(tmp_path, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_UPDATE_CHECK="1")

    def is_up():
        assert server.poll() is None, (tmp_path / "server.log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    with (
        (tmp_path / "server.log").open("w") as log,
        subprocess.Popen(command, env=variables, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(is_up)
            options = [
                "--against",
                toy_model,
                "--env=toy",
                "--tasks=3",
                "--set=budget.turns=3",
                "--set=budget.tokens_per_turn=12",
            ]
            name = f"http://127.0.0.1:{port}/v1#{toy_model}"
            found = as_json(lake.home.path, "eval", name, *options, TRACELAKE_ENDPOINT_KEY="a-key-of-ours")
        finally:
            server.kill()
    query = """SELECT list((tool, arguments) ORDER BY task_id, step) FROM steps JOIN episodes USING (episode_id)
               GROUP BY source"""
    (served,), (local,) = sql(lake, query)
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
