import base64
import gzip
import http.client
import json
import random
import resource
import select
import sqlite3
from contextlib import ExitStack, closing

import traces
from commands import spawn, wait_for
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from playing import logged, sql
from serving import serving
from traces import otlp, span, spans

from tracelake.ingest.otel.receiver import JSON, MAX_BODY_BYTES, PROTOBUF, receive
from tracelake.lakehouse.audit.tables import audit
from tracelake.server.otlp_route import MAX_WAITING_BYTES
from tracelake.stream.event import Event

ROWS = [
    f"SELECT * EXCLUDE (episode_id) FROM {name} WHERE episode_id = '{{}}' ORDER BY ALL" for name in ("turns", "steps")
]


def send(lake, some):
    assert receive(lake.home, json.dumps(otlp(some)).encode(), JSON, gzipped=False) == b"{}"
    lake.refresh()


def sdk_spans():
    provider, memory = TracerProvider(resource=Resource({"tracelake.dataset": "live"})), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("agent", attributes={"gen_ai.operation.name": "invoke_agent"}) as root:
        answer = {
            "openinference.span.kind": "LLM",
            "llm.input_messages.0.message.role": "user",
            "llm.input_messages.0.message.content": "Go.",
            "llm.output_messages.0.message.contents.0.message_content.text": "Trying.",
            "llm.token_count.prompt": 12,
            "odd": [1.5, float("inf")],
        }
        tracer.start_span("model", attributes=answer).end()
        tool = tracer.start_span("execute_tool scan", attributes={"gen_ai.operation.name": "execute_tool"})
        tool.set_status(trace.StatusCode.ERROR, "refused with DB_PASSWORD=hunter22")
        tool.end()
        root.add_event(
            "gen_ai.evaluation.result", {"gen_ai.evaluation.name": "reward", "gen_ai.evaluation.score.value": 0.5}
        )
    return memory.get_finished_spans()


def test_the_real_sdk_is_acknowledged_only_for_what_a_kill_cannot_lose(any_lake):
    finished = sdk_spans()
    with serving(any_lake.home.path) as server:
        for compression, some in ((Compression.Gzip, finished[::-1][:2]), (Compression.NoCompression, finished)):
            exporter = OTLPSpanExporter(f"{server.url}/v1/traces", compression=compression)
            assert exporter.export(some) == SpanExportResult.SUCCESS
        server.process.kill()
    assert audit(any_lake).faults == []
    assert sql(any_lake, "SELECT count(*), count(DISTINCT stream_id) FROM events") == [(3, 3)]
    assert sql(any_lake, "SELECT dataset, status, reward FROM episodes") == [("live", "completed", 0.5)]
    assert sql(any_lake, "SELECT text, prompt_tokens FROM turns") == [("Trying.", 12)]
    assert sql(any_lake, "SELECT tool, observation, is_error FROM steps") == [
        ("scan", "refused with DB_PASSWORD=[masked]", True)
    ]


def test_spans_late_twice_and_out_of_order_give_the_same_episode(lake):
    send(lake, spans(trace="00" * 15 + "01"))
    expected = [sql(lake, query.format("tr-" + "00" * 15 + "01")) for query in ROWS]
    for seed in (2, 3):
        arrivals = random.Random(seed).sample(spans(trace=f"{seed:032}") * 2, 10)
        for count, each in enumerate(arrivals, 1):
            send(lake, [each])
            has_root = any(not seen["parentSpanId"] for seen in arrivals[:count])
            status = sql(lake, f"SELECT status FROM stored_episodes WHERE episode_id = 'tr-{seed:032}'")
            assert status == [("completed" if has_root else "truncated",)]
        assert [sql(lake, query.format(f"tr-{seed:032}")) for query in ROWS] == expected
    assert sql(lake, "SELECT count(*) FROM stored_steps") == [(6,)]
    assert audit(lake).faults == []


def test_a_trace_can_be_read_as_it_was_before_a_late_span(lake):
    send(lake, spans()[:3])
    [(episode_id, before)] = sql(lake, "SELECT episode_id, hash FROM episodes")
    send(lake, spans()[3:])
    assert len(lake.records([episode_id], {episode_id: before})[episode_id].steps()) == 1
    assert len(lake.records([episode_id])[episode_id].steps()) == 2


def test_only_a_score_named_reward_is_one_and_a_late_score_leaves_the_end_where_it_was(lake):
    def score(name, value, second):
        return span(name, second, "root", gen_ai__evaluation__name=name, gen_ai__evaluation__score__value=str(value))

    query = "SELECT reward, success, len(checks), epoch_us(ended_at) FROM episodes"
    send(lake, [span("root", 0, "", gen_ai__operation__name="invoke_agent")])
    [(*_, end)] = sql(lake, query)
    send(lake, [score("hallucination", 1, 5000)])
    assert sql(lake, query) == [(None, None, 1, end)]
    send(lake, [score("reward", 0.5, 9000)])
    assert sql(lake, query) == [(0.5, False, 2, end)]


def test_nested_agents_wrapped_calls_and_parents_in_a_circle(lake):
    agent, model = {"gen_ai__operation__name": "invoke_agent"}, {"gen_ai__operation__name": "chat"}
    inner = [span("helper", 1, **agent), span("outer", 2, "helper", **model), span("inner", 2, "outer", **model)]
    send(lake, [span("root", 0, "", **agent), *inner, span("a", 5, "b", **model), span("b", 6, "a")])
    assert sql(lake, "SELECT agent FROM turns ORDER BY turn") == [("helper",), (None,)]


def test_a_span_too_deep_to_read_back_is_rejected_and_not_acknowledged(lake):
    deep = span("deep", 1) | {"attributes": {"a": json.loads("[" * 220 + "]" * 220)}}
    reply = receive(lake.home, json.dumps(otlp([deep])).encode(), JSON, gzipped=False)
    assert (logged(lake.home.log), b"128 deep" in reply) == ([], True)


def test_bad_requests_are_refused_under_a_cap_on_memory_and_bad_spans_are_counted(lake):
    with serving(lake.home.path, by=spawn) as server:
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (3 * 2**30,) * 2)
        resource.prlimit(server.pid, resource.RLIMIT_CPU, (60, 60))

        def status(body, kind=JSON, **headers):
            return server.ask("/v1/traces", body, Content_Type=kind, **headers).status

        bomb = gzip.compress(bytes(2**24)) * 1000
        many = b"\x0a\x84\xea\x30\x12\x80\xea\x30" + b"\x12\x00" * 400_000
        assert status(bomb, Content_Encoding="gzip") == status(bytes(MAX_BODY_BYTES + 1), PROTOBUF) == 413
        assert status(b"[" * 10**6) == status(b"\xff", PROTOBUF) == status(many, PROTOBUF) == status(b'{"a":1}') == 400
        assert status(b"{}", Content_Encoding="gzip") == 400
        assert status(b"{}", "text/plain") == status(b"{}", Content_Encoding="br") == 415
        assert logged(lake.home.log) == []
        body = gzip.compress(json.dumps(otlp([*traces.spans(), {"name": "no ids"}])).encode())
        reply = server.ask("/v1/traces", body, Content_Type=f"{JSON}; charset=utf-8", Content_Encoding="gzip")
        assert json.loads(reply.body)["partialSuccess"]["rejectedSpans"] == "1"
        assert server.json("/api/episodes")["episodes"][0]["steps"] == 2


def test_while_the_log_stalls_nothing_is_acknowledged_and_senders_are_pushed_back(lake):

    body = json.dumps(otlp()).encode().ljust(MAX_BODY_BYTES)
    with serving(lake.home.path) as server, ExitStack() as stack:
        database = stack.enter_context(closing(sqlite3.connect(lake.home.path / "log.sqlite")))
        database.execute("BEGIN IMMEDIATE")
        senders = []
        for _ in range(MAX_WAITING_BYTES // len(body) + 1):
            senders.append(stack.enter_context(closing(http.client.HTTPConnection(server.url.removeprefix("http://")))))
            senders[-1].request("POST", "/v1/traces", body, {"Content-Type": JSON})
        [answered] = wait_for(lambda: [each for each in senders if select.select([each.sock], [], [], 0)[0]])
        assert ((reply := answered.getresponse()).status, reply.headers["Retry-After"]) == (429, "1")
        database.rollback()
        assert {each.getresponse().status for each in senders if each is not answered} == {200}


def test_bytes_are_masked_too(lake):
    request = otlp([span("upload", 1)])
    value = {"bytesValue": base64.b64encode(b"\xff token=Zq81xLmPd03").decode()}
    request["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["attributes"] = [{"key": "body", "value": value}]
    receive(lake.home, json.dumps(request).encode(), JSON, gzipped=False)
    [event] = [Event.decode(each.value) for each in logged(lake.home.log)]
    assert base64.b64decode(json.loads(event.payload)["attributes"]["body"]) == b"\xff token=[masked]"
