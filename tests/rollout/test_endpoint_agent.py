import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from commands import as_json, tracelake
from model_server import complete, serving_model
from playing import logged, play, sql
from running import quietly

from tracelake.core.errors import TracelakeError
from tracelake.policy.backends.endpoint import ChatEndpoint
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.chat.tool_calls import schemas
from tracelake.policy.config import EndpointConfig
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.agents.model import ModelAgent
from tracelake.stream.episode_events import ToolCall
from tracelake.training.eval_config import evaluation_config
from tracelake.training.policies.export import export_model
from tracelake.training.runner import Runner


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
    lake.refresh()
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


@pytest.fixture
def server():
    """It gives its `replies` in order, and then always the last. A pair is a status and its text; None hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            mock.sent.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            mock.heard.append((time.monotonic(), self.headers))
            if (reply := mock.replies.pop(0) if mock.replies[1:] else mock.replies[0]) is None:
                return
            choice = reply if "finish_reason" in reply else {"message": reply}
            status, text = reply if isinstance(reply, tuple) else (200, json.dumps({"choices": [choice]}))
            self.send_response(status)
            self.send_header("Retry-After", "1" if status == 429 else "0.01")
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.sent, mock.heard, mock.url = [], [], f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


def with_replies(lake, server, *replies):
    server.replies = list(replies)
    return play(lake, EndpointAgent(EndpointConfig(url=server.url, model="m"), 0))


def calling(*calls):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]}


PUT = calling(("put", '{"path": "work/answer", "text": "done"}'))
REPORT = calling(("report", '{"outcome": "fixed", "summary": "", "evidence": [1]}'))


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 9 tokens",
        "prompt is too long: 10 tokens > 9 maximum",
        "The input token count (10) exceeds the maximum number of tokens allowed (9).",
        "the request exceeds the available context size",
    ],
)
def test_each_result_answers_its_call_and_a_full_context_is_graded(lake, server, words):
    first = calling(("put", "{oops"), ("put", '{"path": "work/answer", "text": "done"}'))
    recording = with_replies(lake, server, first, (400, words))
    asked, *results = server.sent[1]["messages"][2:]
    assert [each["id"] for each in asked["tool_calls"]] == [each["tool_call_id"] for each in results]
    assert asked["tool_calls"][0]["function"]["arguments"] == "{}"
    assert (recording.ended.stop_reason, recording.ended.reward) == ("context_limit", 0.8)


@pytest.mark.parametrize("reply", [(500, "down"), (401, "who?"), (400, "prompt is too long"), "not a message"])
def test_a_fault_of_the_server_earns_no_reward(lake, server, reply):
    ended = with_replies(lake, server, reply).ended
    assert (ended.status, ended.reward) == ("failed", None)


def test_passing_faults_are_outlasted_and_retry_after_is_honoured(lake, server):
    faults = [(status, "not now") for status in (429, 408, 500, 502, 504, 529)]
    assert with_replies(lake, server, *faults[:4], PUT, *faults[4:], None, REPORT).ended.reward == 1
    assert server.heard[1][0] - server.heard[0][0] >= 1


def test_a_server_gets_the_parameters_that_it_takes(lake, server):
    refusals = [(400, "Use 'max_completion_tokens' instead."), (422, 'Unknown name "seed"')]
    assert (
        with_replies(lake, server, *refusals, PUT, (400, "max_completion_tokens is too large"), REPORT).ended.reward
        == 1
    )
    assert [sorted(each.keys() - {"model", "messages", "tools", "temperature"}) for each in server.sent] == [
        ["max_tokens", "seed"],
        ["max_completion_tokens", "seed"],
        ["max_completion_tokens"],
        ["max_completion_tokens"],
        [],
    ]


def test_reasoning_and_signatures_go_back_as_they_came(lake, server):
    signed = PUT["tool_calls"][0] | {"id": "theirs", "type": "function", "extra_content": {"signature": "abc"}}
    said = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [signed]}
    with_replies(lake, server, said, REPORT)
    asked, result = server.sent[1]["messages"][2:]
    assert (asked, result["tool_call_id"]) == (said, "theirs")


def test_content_in_parts_and_a_refusal_are_read_as_text(lake, server):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "So."}]
    turns = with_replies(lake, server, PUT | {"content": parts}, {"refusal": "No."}, REPORT).turns
    assert [(each.action.text, each.action.reasoning) for each in turns[:2]] == [("So.", "Hm."), ("No.", None)]
    assert server.sent[1]["messages"][2]["content"] == parts


def test_turns_that_were_cut_off_are_reported(lake, server):
    server.replies = [{"message": {"content": "Let me"}, "finish_reason": "length"}]
    said = tracelake(lake.home.path, "eval", f"{server.url}#m", "--env=toy", "--tasks=2", "--set=budget.turns=1").stdout
    assert "cut off in 2 of 2 episodes" in said and server.sent[0]["max_tokens"] == 16_384


@pytest.mark.parametrize(
    ("against", "its_own", "sent"),
    [("other/v1#b", None, None), ("other/v1#b", "second", "Bearer second"), ("v1#b", "second", "Bearer first")],
)
def test_a_key_goes_only_to_its_own_endpoint(lake, server, monkeypatch, against, its_own, sent):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"OPENAI_{name}", "X-Key: elsewhere")
    monkeypatch.setenv("TRACELAKE_ENDPOINT_KEY", "first")
    monkeypatch.setenv("TRACELAKE_AGAINST_KEY", its_own or "")
    server.replies = [REPORT]
    runner, names = Runner(lake, quietly, Sources(lake)), [f"{server.url}/v1#a", f"{server.url}/{against}"]
    runner.evaluate("both", evaluation_config(runner.lake, names, ["environment=toy", "evaluation.tasks=1"]), names)
    assert [headers["Authorization"] for _, headers in server.heard] == ["Bearer first", sent]
    assert not any("elsewhere" in str(headers) for _, headers in server.heard)


def test_a_reply_past_the_limit_is_not_read_to_its_end(server, monkeypatch):
    monkeypatch.setattr("tracelake.policy.backends.endpoint.MAX_REPLY_BYTES", 2**20)
    server.replies = [{"content": "x" * 2**21}]
    with pytest.raises(TracelakeError, match="over 1 MiB"):
        ChatEndpoint(EndpointConfig(url=server.url, model="m")).complete({"messages": []}, 1)
    assert len(server.sent) == 1
