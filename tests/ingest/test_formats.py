import json

import pytest
import traces
from hypothesis import given, settings
from hypothesis import strategies as st
from playing import sql
from traces import ANSWER, ASKED, EXAMPLES, FAILED, LISTED, chat, import_records, imported, inspect_sample, write_eval

from tracelake.ingest.formats.recognition import READERS, format_of
from tracelake.ingest.otel.otlp import json_spans
from tracelake.ingest.otel.spans import SpanSealer
from tracelake.ingest.otel.to_episode import assemble
from tracelake.lakehouse.materializer.rows import of_episode
from tracelake.stream.home import Home

STEPS = "SELECT tool, arguments->>'command', observation, decision FROM steps ORDER BY step"
KNOWS_OF_ERRORS = {"atif", "inspect", "mini_swe_agent", "openai_chat", "otlp"}


@pytest.mark.parametrize("form", EXAMPLES)
def test_each_format_gives_the_same_episode_however_it_was_saved(lake, tmp_path, form):
    text = json.dumps(EXAMPLES[form](), indent=1, ensure_ascii=False)
    (file := tmp_path / "trace.json").write_text(text)
    report = imported(lake, file)
    assert (report.formats, report.tool_calls, report.errors) == ({form: 1}, 2, [])
    assert sql(lake, STEPS) == [("bash", "ls", LISTED, None), ("bash", "cat x", FAILED, None)]
    assert sql(lake, "SELECT step FROM steps WHERE is_error") == [(2,)] * (form in KNOWS_OF_ERRORS)
    assert sql(lake, "SELECT text FROM turns ORDER BY turn DESC LIMIT 1") == [(ANSWER,)]
    [(episode_id, reward, status)] = sql(lake, "SELECT episode_id, reward, status FROM episodes")
    assert (reward, status) == (1 if form == "inspect" else None, "completed")
    assert [each.content for each in lake.records([episode_id])[episode_id].started.messages] == [ASKED]
    ends, one_line = lake.home.log.ends(), json.dumps(EXAMPLES[form]())
    for name, saved in {
        "bom.json": "\ufeff" + text,
        "crlf.json": text.replace("\n", "\r\n"),
        "blank.json": "\n\n" + text.replace("\n", "\n \n") + "\n\n",
        "list.json": f"[{text}]",
        "lines.jsonl": f"\ufeff\r\n{one_line}\r\n\r\n",
        "indented.jsonl": text,
    }.items():
        (file := tmp_path / name).write_bytes(saved.encode())
        report = imported(lake, file)
        assert (report.episodes, report.already_there, report.errors) == (0, 1, []), name
    assert lake.home.log.ends() == ends


@pytest.mark.parametrize("zstd", [False, True])
def test_an_eval_archive_gives_each_sample_its_score_or_none(lake, tmp_path, zstd):
    values = ["C", "I", "P", 7, True, "0.25", None, {"a": 1}, float("nan")]
    samples = [inspect_sample(number, value) for number, value in enumerate(values)]
    assert imported(lake, write_eval(tmp_path / "log.eval", samples, zstd=zstd)).errors == []
    scored = [(1, True), (0, False), (0.5, False), (7, None), (1, True), (0.25, False)]
    assert sql(lake, "SELECT reward, success FROM episodes ORDER BY task_id") == [*scored, *[(None, None)] * 3]


def test_a_chat_records_named_scores_are_annotations(lake):
    said = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
    import_records(lake, {"messages": said, "reward": 1, "metrics": {"format": 0.25}, "scores": {"tone": {"value": 4}}})
    assert sql(lake, "SELECT name, value, kind FROM annotations ORDER BY 1") == [
        ("format", 0.25, "source"),
        ("tone", 4, "source"),
    ]


def test_a_reply_of_one_word_under_an_unknown_name_is_named(lake):
    asked = [{"role": "user", "content": "?"}]
    import_records(lake, *({"messages": asked, name: "No"} for name in ("final_answer", "model_output", "language")))
    assert sql(lake, "SELECT count(*) FROM episodes WHERE len(unread) = 1") == [(2,)]


def test_results_find_their_calls_without_ids_late_or_twice(lake):
    def calling(*ids):
        return {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": "f"}} for each in ids]}

    def result(text, call_id=None):
        return {"role": "tool", "content": text, "tool_call_id": call_id}

    older = {"role": "assistant", "function_call": {"name": "g", "arguments": "not JSON"}}
    messages = [result("stray"), calling(None, None), result("1"), result("2"), calling("x", "y"), result("4", "y")]
    messages += [result("4 again", "y"), older, {"role": "function", "content": "5"}, result("3", "x"), calling("x")]
    import_records(lake, {"messages": [*messages, result("nobody's", "z")]})
    observations = [text for (text,) in sql(lake, "SELECT observation FROM steps ORDER BY step")]
    assert observations == ["1", "2", "3", "4\n4 again", "5", None]


def test_an_embedded_sub_agent_follows_the_step_that_started_it(lake):
    outer, inner = traces.atif(), traces.atif() | {"trajectory_id": "sub", "agent": {"name": "helper"}}
    outer["steps"][1]["observation"]["results"][0]["subagent_trajectory_ref"] = [{"trajectory_id": "sub"}]
    assert import_records(lake, outer | {"subagent_trajectories": [inner]}).tool_calls == 4
    assert [agent for (agent,) in sql(lake, "SELECT agent FROM turns ORDER BY turn")] == [
        None,
        *["helper"] * 3,
        None,
        None,
    ]


def test_a_bare_list_of_messages_runs_its_fences_only_if_mini_swe_agent_wrote_it():
    messages = [{"role": "user", "content": "How?"}, {"role": "assistant", "content": "```bash\nls\n```"}]
    assert format_of(messages, "chat.json") == "openai_chat"
    assert format_of(messages, "x.traj.json") == "mini_swe_agent"
    assert format_of([*messages, {"role": "user", "content": "<returncode>0"}], "chat.json") == "mini_swe_agent"


def test_an_inspect_sample_that_a_retry_copied_is_one_episode_until_it_is_scored_anew(lake):
    def log(run_id, value):
        return traces.inspect_log(inspect_sample(1, value) | {"uuid": "u"}) | {"eval": {"run_id": run_id}}

    assert [import_records(lake, each).episodes for each in (log("a", "C"), log("b", "C"), log("b", "I"))] == [1, 0, 1]


def test_a_message_with_no_role_is_a_bad_record_unless_it_is_a_responses_item(lake):
    asked = {"role": "user", "content": "Look."}
    good, bad = ({"messages": [asked, item | {"content": "text"}]} for item in ({"type": "web_search_call"}, {}))
    report = import_records(lake, good, bad)
    assert (report.episodes, report.bad_records) == (1, 1)
    assert "no role" in report.errors[0]


def test_sharegpt_calls_in_turns_of_their_own_get_their_own_results(lake):
    calls = [{"from": "function_call", "value": json.dumps({"name": name})} for name in "ab"]
    import_records(lake, {"conversations": [*calls, *({"from": "Observation", "value": name} for name in "ab")]})
    assert sql(lake, "SELECT tool, observation FROM steps ORDER BY step") == [("a", "a"), ("b", "b")]


def test_secrets_in_headers_are_masked_whether_they_come_as_text_or_as_values(lake):
    headers = {"Authorization": "Basic YWRtaW46aHVudGVyMg==", "x-api-key": "hunter-two"}
    import_records(lake, chat(listed=json.dumps(headers), headers=headers))
    assert sql(lake, "SELECT count(*) FROM events WHERE payload LIKE '%YWRt%' OR payload LIKE '%hunter%'") == [(0,)]


def test_secrets_are_masked_in_the_episode_and_in_its_kept_source(lake):
    token = "ghp_" + "a1" * 18
    import_records(lake, chat(listed=f"it is {token}", settings={"api_key": "plain-words-here"}, note="kept \ud800"))
    [(events,)] = sql(lake, "SELECT string_agg(payload) FROM events")
    assert token not in events and "plain-words" not in events
    [(source,)] = sql(lake, "SELECT payload->>'record' FROM events WHERE type = 'source.kept'")
    assert json.loads(source) == chat(listed="it is [masked]", settings={"api_key": "[masked]"}, note="kept \\ud800")


ODD_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "x", "[]", '{"a": [1]}', "agent", "tool"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "role", "name"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def holders(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from holders(item)


@pytest.fixture(scope="module")
def sealer(tmp_path_factory):
    return SpanSealer(Home(tmp_path_factory.mktemp("home")))


@settings(max_examples=1500)
@given(st.sampled_from(sorted(EXAMPLES)), st.lists(st.tuples(st.integers(0, 500), ODD_VALUES), min_size=1, max_size=3))
def test_a_record_of_any_shape_is_read_or_refused_and_never_crashes(sealer, form, changes):
    record = {"eval": {"task": "t"}, "sample": inspect_sample()} if form == "inspect" else EXAMPLES[form]()
    record = json.loads(json.dumps(record))
    for place, value in changes:
        places = list(holders(record))
        holder, key = places[place % len(places)]
        holder[key] = json.loads(json.dumps(value))
    assert format_of(record, "x.json") in (*EXAMPLES, None)
    try:
        if form != "otlp":
            transcript = READERS[form](record)
            assert transcript.started(source="import") and transcript.ending()
            return
        events = [sealer.seal(each).event for each in json_spans(record) if isinstance(each, dict)]
    except ValueError:
        return
    # Whatever was accepted must also become rows, or it would stop the materializer.
    assert not events or of_episode(assemble("tr-x", events, None))["episodes"]
