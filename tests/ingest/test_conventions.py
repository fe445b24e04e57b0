import base64
import json
from base64 import b64encode
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from playing import sql
from traces import otlp, span

from tracelake.api.reader import Reader
from tracelake.core.errors import BadInput
from tracelake.ingest.otel.attributes import with_content
from tracelake.ingest.otel.otlp import json_spans
from tracelake.ingest.otel.receiver import JSON, receive
from tracelake.ingest.otel.spans import SpanSealer, sealed_span, signed_records
from tracelake.ingest.otel.to_episode import assemble
from tracelake.lakehouse.materializer.conversation import ConversationRows
from tracelake.server.otlp_grpc import serving_grpc
from tracelake.stream.episode_events import SpanReceived
from tracelake.stream.home import Home

ASKED, ARGUMENTS = {"role": "user", "content": "Port?"}, '{"of": "ssh"}'
CALL = {"id": "a", "function": {"name": "port", "arguments": ARGUMENTS}}
REPLY = {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]}
CHAT, TOOL = {"gen_ai.operation.name": "chat"}, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "port"}
ENVELOPE = {"type": "tool", "content": "22", "tool_call_id": "a"}


def made(name, start, named, parent="root", end=None, events=()):
    plain = {key: each if isinstance(each, str | int) else json.dumps(each) for key, each in named.items()}
    told = [{"name": f"gen_ai.{kind}", "attributes": fields} for kind, fields in events]
    return span(name, start, parent) | {
        "attributes": plain,
        "events": told,
        "endTimeUnixNano": (end or start + 1) * 10**9,
    }


def chat(name, start, asked, reply, **options):
    said = {"gen_ai.input.messages": asked, "gen_ai.output.messages": [reply]}
    return made(name, start, CHAT | said, **options)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("home")) as home:
        sealer = SpanSealer(home)
        yield lambda *some: assemble("tr-x", [sealer.seal(each).event for each in json_spans(otlp(list(some)))], None)


def as_bytes(value):
    return {"bytesValue": base64.b64encode(json.dumps(value).encode()).decode()}


CONVENTIONS = {
    "openinference": [
        made("model", 1, {"openinference.span.kind": "LLM"} | {
            "llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Port?",
            **{f"llm.output_messages.0.message.{key}": each for key, each in {
                "contents.0.message_content.type": "reasoning", "contents.0.message_content.text": "Hm.",
                "contents.1.message_content.type": "text", "contents.1.message_content.text": "Looking.",
                "tool_calls.0.tool_call.function.name": "port", "tool_calls.0.tool_call.function.arguments": ARGUMENTS,
            }.items()},
        }),
        made("port", 3, {"openinference.span.kind": "TOOL", "input.value": "ssh", "output.value": ENVELOPE}),
    ],
    "openllmetry": [
        made("model", 1, {"gen_ai.request.model": "m", "gen_ai.prompt.0.content": "Port?"}
             | {"gen_ai.completion.0.content": "Looking."}),
        made("t", 3, {"traceloop.span.kind": "tool", "traceloop.entity.name": "port", "traceloop.entity.output": '"22"'}
             | {"traceloop.entity.input": {"args": [], "kwargs": {"of": "ssh"}}}),
    ],
    "vercel": [
        made("model", 1, {"ai.operationId": "ai.streamText.doStream", "ai.prompt.messages": [ASKED]}
             | {"ai.response.text": "Looking."}),
        made("t", 3, {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "port", "ai.toolCall.args": ARGUMENTS}
             | {"ai.toolCall.result": '"22"'}),
    ],
    "strands": [
        made("model", 1, CHAT, events=[("user.message", {"content": '[{"text": "Port?"}]'}),
                                       ("choice", {"message": '[{"text": "Looking."}]'})]),
        made("t", 3, TOOL, events=[("tool.message", {"content": ARGUMENTS}),
                                   ("choice", {"message": '[{"text": "22"}]'})]),
    ],
    "adk, around a client's span": [
        made("outer", 1, {"gen_ai.request.model": "m", "gcp.vertex.agent.llm_request": {"contents": [ASKED]}}, end=9),
        made("inner", 1, CHAT | {"gen_ai.completion": {"choices": [{"message": REPLY}]}}, "outer"),
        made("t", 3, TOOL | {"gcp.vertex.agent.tool_response": "22"}, "outer"),
        made("merged", 4, TOOL | {"gen_ai.tool.name": "(merged tools)"}, "outer"),
    ],
    "langsmith": [
        made("template", 0, CHAT | {"langsmith.span.kind": "prompt"}),
        span("model", 1) | {"attributes": [
            {"key": "langsmith.span.kind", "value": {"stringValue": "llm"}},
            {"key": "gen_ai.prompt", "value": as_bytes({"messages": [[{"type": "human", "content": "Port?"}]]})},
            {"key": "gen_ai.completion", "value": as_bytes({"generations": [[{"message": REPLY}]]})},
        ]},
        made("t", 3, TOOL | {"gen_ai.completion": {"output": ENVELOPE}}),
    ],
    "older pydantic ai, around an mcp client's span": [
        made("model", 1, CHAT | {"events": [ASKED | {"event.name": "gen_ai.user.message"},
                                            {"event.name": "gen_ai.choice", "message": REPLY}]}),
        made("outer", 3, {"gen_ai.tool.name": "port", "gen_ai.tool.call.id": "a"}),
        made("inner", 3, TOOL | {"gen_ai.tool.call.result": "22"}, "outer"),
    ],
}  # fmt: skip


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_each_convention_gives_the_same_episode(read, convention):
    record = read(span("root", 0, ""), *CONVENTIONS[convention])
    [turn], [step] = record.turns, record.steps()
    assert ([each.content for each in record.started.messages], record.started.unread) == (["Port?"], ())
    assert (turn.action.text, turn.action.agent, turn.action.seconds) == ("Looking.", None, 1)
    assert (step.call.tool, step.call.arguments, step.observation) == ("port", ARGUMENTS, "22")


def test_sub_agents_that_run_at_once_keep_their_own_prompts_and_calls(read):
    some = [span("root", 0, "", gen_ai__operation__name="invoke_agent")]
    for late, name in enumerate(("red", "blue")):
        asked = [{"role": "user", "content": f"Go, {name}."}]
        history = [*asked, REPLY, {"role": "tool", "tool_call_id": "a", "content": name}]
        some += [
            made(name, 1, {"openinference.span.kind": "AGENT"}, end=20),
            chat(f"{name}1", 2 + late, asked, REPLY, parent=name, end=5),
            made(f"{name}2", 6 + late, TOOL | {"gen_ai.tool.call.id": "a"}, name),
            chat(f"{name}3", 9 + late, history, {"role": "assistant", "content": "Done."}, parent=name, end=12),
        ]
    record = read(*some)
    assert [each.action.agent for each in record.turns] == ["red", "blue"] * 2
    assert [(each.turn, each.observation) for each in record.steps()] == [(1, "red"), (2, "blue")]
    told = [(each.agent, each.text) for turn in record.turns for each in turn.observations if each.agent]
    assert told == [("red", "Go, red."), ("blue", "Go, blue.")]


def test_a_call_with_no_result_keeps_its_time_and_gets_no_empty_result(read):
    record = read(span("root", 0, ""), chat("ask", 1, [ASKED], REPLY), made("run", 2, TOOL, end=6))
    [step] = ConversationRows(record).steps
    assert (step["started_at"].second, step["seconds"], step["observation"]) == (2, 4, None)
    assert record.replies(record.turns[0]) == []


def test_what_may_be_a_call_is_named_and_what_was_left_out_is_not_imitated(read):
    record = read(chat("ask", 1, [ASKED], REPLY), made("run", 3, {"acme.tool_name": "port"}), made("end", 5, CHAT))
    assert record.started.unread == ("a span named run", "a call of port with no span or result")
    assert ([each.action.imitate for each in record.turns], record.steps()) == ([True, False], [])


def test_messages_come_as_logs_over_grpc_with_the_token(lake):
    def log(name, text):
        ids = {key: base64.b64encode(b"\xab" * size).decode() for key, size in (("traceId", 16), ("spanId", 8))}
        return ids | {"eventName": name, "body": {"stringValue": json.dumps(text)}, "timeUnixNano": 10**9}

    records = [
        log("gen_ai.user.message", ASKED),
        log("gen_ai.choice", {"message": {"content": "password=Zq81xLmPd03"}}),
        log("other", ""),
    ]
    body = ParseDict({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}, ExportLogsServiceRequest())
    state = SimpleNamespace(lake=lake, token="t" * 16, materializer=SimpleNamespace(expect=lambda: None))
    with (
        serving_grpc(state, "127.0.0.1", 0) as address,
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        export = channel.unary_unary("/opentelemetry.proto.collector.logs.v1.LogsService/Export")
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            export(body.SerializeToString())
        for _ in range(2):
            reply = export(body.SerializeToString(), metadata=[("authorization", f"Bearer {state.token}")])
        with pytest.raises(BadInput, match="--grpc-port"), serving_grpc(state, "127.0.0.1", int(address.split(":")[1])):
            pass
    assert ExportLogsServiceResponse.FromString(reply).partial_success.rejected_log_records == 1
    receive(lake.home, json.dumps(otlp([made("ab" * 8, 1, CHAT, "")])).encode(), JSON, gzipped=False)
    assert sql(lake, "SELECT text FROM messages ORDER BY position") == [("Port?",), ("password=[masked]",)]


def test_a_secret_in_base64_is_masked_when_it_is_stored_and_when_it_is_read(tmp_path):
    secret = "ghp_" + "a1B2c3D4e5F6" * 3
    hidden = {"gen_ai.prompt": as_bytes({"messages": [ASKED | {"content": secret}]})["bytesValue"]}
    with Home(tmp_path) as home:
        stored = SpanSealer(home).seal(next(json_spans(otlp([made("model", 1, hidden)])))).span
    for named in (stored.attributes, with_content(stored.model_copy(update={"attributes": hidden}))):
        assert json.loads(named["gen_ai.prompt"])["messages"][0]["content"] == "[masked]"


def test_plain_text_in_base64_hides_no_secret_in_a_new_span_or_in_the_source_of_an_old_one(lake):
    hidden, harmless = (b64encode(each).decode() for each in (b"export DB_PASSWORD=hunter2x9", b"nothing to hide"))
    given, masked = {"a": hidden, "b": [hidden], "c": harmless}, "export DB_PASSWORD=[masked]"
    fields = next(json_spans(otlp([made("model", 1, {})])))
    fields |= {"attributes": given, "resource": given, "events": [{"name": "said", "attributes": given}]}
    new = SpanSealer(lake.home).seal(fields)
    lake.home.log.append(signed_records(lake.home, [sealed_span(lake.home, new.episode_id, SpanReceived(**fields))]))
    with Reader(lake.home.path) as reader:
        for each in (new.span.model_dump(), *reader.source(new.episode_id)):
            for named in (each["attributes"], each["resource"], each["events"][0]["attributes"]):
                assert named == {"a": masked, "b": [masked], "c": harmless}


def test_bytes_that_are_not_text_hide_no_secret_in_the_source_of_an_old_span(lake):
    hidden, harmless = (b64encode(each).decode() for each in (b"\xff token=Zq81xLmPd03", b"\xff\xd8 a picture"))
    fields = next(json_spans(otlp([made("model", 1, {})]))) | {"attributes": {"a": hidden, "b": harmless}}
    old = sealed_span(lake.home, SpanSealer(lake.home).seal(fields).episode_id, SpanReceived(**fields))
    lake.home.log.append(signed_records(lake.home, [old]))
    with Reader(lake.home.path) as reader:
        [shown] = reader.source(old.episode_id)
    assert shown["attributes"] == {"a": b64encode(b"\xff token=[masked]").decode(), "b": harmless}


@pytest.mark.parametrize(
    ("said", "text", "unread"),
    [
        (
            {"gen_ai.output.messages": json.dumps([REPLY])[:-9]},
            "",
            ["JSON that was cut short in gen_ai.output.messages"],
        ),
        ({"gen_ai.completion.0.content": '[{"type": "text", "te'}, "", ["JSON that was cut short in a message"]),
        ({"output.value": '{"port": 22} is it.'}, '{"port": 22} is it.', []),
        ({"gen_ai.output.messages": [{"content": "A"}, {"content": "B"}]}, "A\nB", ["several replies in one span"]),
        ({"gen_ai.output.messages": [{"content": "A"}, {"content": "B"}], "gen_ai.request.choice.count": 2}, "A", []),
        ({"llm.choices.0.completion.text": "A"}, "A", []),
    ],
)
def test_a_span_s_reply_is_read_whole_or_named(read, said, text, unread):
    record = read(made("model", 1, CHAT | said))
    action = record.turns[0].action
    assert (action.text, action.imitate, list(record.started.unread)) == (text, bool(text), unread)


def test_a_system_prompt_that_changes_is_kept(read):
    reply, (one, two) = {"role": "assistant", "content": "22."}, ({"role": "system", "content": each} for each in "12")
    record = read(chat("a", 1, [one, ASKED], reply), chat("b", 3, [two, ASKED, reply, ASKED], reply))
    assert [(each.role, each.text) for each in record.turns[0].observations] == [("system", "2"), (None, "Port?")]
