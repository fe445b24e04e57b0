import gzip
import io
import json
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from conversations import CONVERSATIONS, at, claude_code, codex
from playing import sql
from pyarrow import parquet
from traces import chat, import_records, imported, inspect_log, inspect_sample, write_lines

from tracelake.ingest import Recorder
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats.recognition import format_of, transcript_from
from tracelake.stream.episode_events import ActionProposed

ASKED = {"role": "user", "content": "Look."}
TEXT = {"type": "text", "text": "22"}


def read(record):
    transcript = transcript_from(record, format_of(record, "x.json"))
    turns = [each for each in transcript.middle if isinstance(each, ActionProposed)]
    return transcript.started(source="import"), turns, [each for each in transcript.middle if each not in turns]


@pytest.mark.parametrize("dialect", CONVERSATIONS)
def test_each_dialect_gives_the_same_episode(dialect):
    started, turns, results = read(CONVERSATIONS[dialect])
    assert [(each.role, each.content) for each in started.messages] == [("system", "Be brief."), ("user", "Ports?")]
    assert [(each.text, each.reasoning) for each in turns] == [("Looking.", "Hm."), ("22.", None)]
    assert [(each.tool, json.loads(each.arguments)) for each in turns[0].calls] == [
        ("port", {"of": name}) for name in ("ssh", "x")
    ]
    failed = dialect not in ("responses", "hermes", "gemini")
    found = sorted((each.step, each.text, each.is_error) for each in results)
    assert (found, started.unread) == ([(1, "22", False), (2, "unknown", failed)], ())


def test_what_the_provider_ran_is_a_call_and_its_result_is_not_the_reply():
    used = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "ssh"}}
    found = {
        "type": "web_search_tool_result",
        "tool_use_id": "a",
        "content": [{"type": "web_search_result", "url": "u"}],
    }
    reply = {
        "role": "assistant",
        "content": [used, found, {"type": "text", "text": "22."}],
        "usage": {"output_tokens": 5},
    }
    _, turns, [result] = read({"messages": [ASKED, reply]})
    assert [(len(each.calls), each.text, each.completion_tokens) for each in turns] == [(1, "", 5), (0, "22.", None)]
    assert (result.step, json.loads(result.text)) == (1, found["content"])


def test_words_about_a_format_and_a_tool_s_own_data_stay_as_they_are():
    files = [{"type": "file", "path": "a"}]
    spoken = 'Write <tool_call>{"name": "f"}</tool_call>, or:\n```bash\nls\n```'
    messages = chat(listed=files, answer=spoken)["messages"]
    messages[2]["content"] = "<returncode>1"
    started, turns, results = read(messages)
    assert (turns[-1].text, turns[-1].calls, json.loads(results[-1].text), started.unread) == (spoken, (), files, ())


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        (
            {"input_tokens": 6, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 5, "output_tokens": 2},
            (51, 40, 2),
        ),
        ({"inputTokens": 6, "cacheReadInputTokens": 4, "outputTokens": 2, "totalTokens": 12}, (10, 4, 2)),
        ({"input_tokens": 6, "input_tokens_details": {"cached_tokens": 4}, "output_tokens": 2}, (6, 4, 2)),
        ({"prompt_tokens": 6, "cache_read_input_tokens": 4, "completion_tokens": 2}, (6, 4, 2)),
        ({"input_tokens": 6, "input_tokens_cache_read": 4, "output_tokens": 2, "total_tokens": 8}, (6, 4, 2)),
        (
            {"promptTokenCount": 6, "cachedContentTokenCount": 4, "candidatesTokenCount": 2, "thoughtsTokenCount": 3},
            (6, 4, 5),
        ),
    ],
)
def test_the_prompt_counts_its_cached_tokens_once(usage, counts):
    assert tuple(read_usage(usage)[f"{name}_tokens"] for name in ("prompt", "cached", "completion")) == counts


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss_mask": 0}, {"masked": True}])
def test_a_flag_against_imitation_marks_its_turn(flag):
    turns = [
        {"from": "gpt", "value": "Wrong."} | flag,
        {"from": "human", "value": "No."},
        {"from": "gpt", "value": "22."},
    ]
    assert [(each.imitate, each.agent) for each in read({"conversations": turns})[1]] == [(False, None), (True, None)]


def test_a_coding_agent_s_session_is_one_episode_with_its_times_and_tokens(lake, tmp_path):
    file = write_lines(tmp_path / "both.jsonl", *claude_code("one"), *claude_code("two"), *codex())
    report = imported(lake, file)
    assert (report.formats, report.errors, report.unread) == ({"claude_code": 2, "codex": 1}, [], {})
    query = """SELECT session, t.model, t.prompt_tokens, t.cached_tokens, observation, is_error, s.seconds
               FROM steps s JOIN turns t USING (episode_id, turn) JOIN episodes USING (episode_id) ORDER BY ALL"""
    assert sql(lake, query) == [
        ("c", "m", 10, 4, "Exit code: 1", True, 2),
        *[(name, "m", 10, 4, *each) for name in ("one", "two") for each in (("22", False, 1), ("unknown", True, 1))],
    ]
    assert sql(lake, "SELECT DISTINCT turns, epoch(ended_at - started_at) FROM episodes") == [(2, 5)]
    assert imported(lake, file).already_there == 3


def test_codex_s_older_files_and_its_printed_events_are_sessions_too(lake, tmp_path):
    def item(name, kind, event="completed", **fields):
        return {"type": f"item.{event}", "item": {"id": name, "type": kind, **fields}}

    header, items = {"id": "old", **at(0), "instructions": None}, [each["payload"] for each in codex()[2:5]]
    items[0] = items[0] | {"type": "message"}
    printed = [
        {"type": "thread.started", "thread_id": "exec"},
        {"type": "turn.started"},
        item("0", "reasoning", text="Hm."),
        item("1", "command_execution", "started", command="ls", status="in_progress"),
        item("1", "command_execution", command="ls", aggregated_output="no", exit_code=2, status="failed"),
        item("2", "mcp_tool_call", server="s", tool="t", result={"content": [TEXT]}, exit_code="0", status="completed"),
        item("3", "file_change", changes=[{"path": "a", "kind": "add"}], status="failed"),
        item("4", "web_search", query="ssh"),
        item("5", "agent_message", text="22."),
        {"type": "turn.completed", "usage": {"input_tokens": 10, "cached_input_tokens": 4, "output_tokens": 2}},
    ]
    file = write_lines(tmp_path / "all.jsonl", header, {"record_type": "state"}, *items, *printed)
    first = write_lines(tmp_path / "first.json", {"session": header | {"id": "first"}, "items": items})
    report = imported(lake, file, first)
    assert (report.formats, report.errors, report.unread) == ({"codex": 3}, [], {})
    query = """SELECT session, t.text, tool, observation, is_error, imitate
               FROM episodes JOIN turns t USING (episode_id) LEFT JOIN steps USING (episode_id, turn)
               ORDER BY session, turn"""
    assert sql(lake, query) == [
        ("exec", "", "shell", "no", True, False),
        ("exec", "", "s__t", "22", False, False),
        ("exec", "", "apply_patch", "", True, False),
        ("exec", "", "web_search", None, None, False),
        ("exec", "22.", None, None, None, False),
        *[(name, "", "shell", "Exit code: 1", True, True) for name in ("first", "old")],
    ]
    assert sql(lake, "SELECT sum(prompt_tokens), sum(cached_tokens) FROM turns") == [(10, 4)]


@pytest.mark.parametrize(
    ("output", "success", "failed"),
    [
        ("apply_patch verification failed: no such line", None, True),
        ("patch rejected by user", None, True),
        ({"content": "No.", "success": False}, None, True),
        ("No room.", False, True),
        ("Done. No patch rejected.", True, False),
    ],
)
def test_a_patch_that_codex_did_not_apply_is_an_error(output, success, failed):
    entries = codex()
    entries[4]["payload"]["output"] = output
    ended = {"type": "event_msg", "payload": {"type": "patch_apply_end", "call_id": "a", "success": success}}
    assert [each.is_error for each in read([*entries, ended])[2]] == [failed]


def test_what_is_not_understood_is_named_at_import_and_in_the_table(lake):
    part = {"role": "assistant", "content": [{"type": "shell_use", "command": "ls"}]}
    field = {"role": "assistant", "content": "Looking.", "actions": [{"run": "ls"}]}
    report = import_records(lake, {"messages": [ASKED, part]}, {"messages": [ASKED, field]}, chat())
    named = ["a message's field actions", "a part of type shell_use"]
    assert (report.episodes_with_unread, sorted(report.unread)) == (2, named)
    with Recorder(lake.home.path) as recorder, recorder.episode("Look.", user="ann") as episode:
        episode.add({"choices": [{"message": part}], "model": "m", "usage": {"prompt_tokens": 3}})
    assert sql(lake, "SELECT unnest(unread) FROM episodes ORDER BY 1") == [(each,) for each in (*named, named[1])]
    query = "SELECT t.model, t.prompt_tokens FROM turns t JOIN episodes e USING (episode_id) WHERE e.user = 'ann'"
    assert sql(lake, query) == [("m", 3)]


def test_an_invalidated_sample_has_no_score_and_an_older_one_has_its_log_s_time():
    sample = inspect_sample() | {"invalidation": {"reason": "a leak"}}
    transcript = transcript_from(
        {"eval": inspect_log()["eval"] | {"created": "2024-05-01T10:00:00"}, "sample": sample}, "inspect"
    )
    ended = transcript.ending()[-1]
    assert (ended.success, ended.stop_reason, transcript.start["time"].year) == (None, "invalidated", 2024)


def test_compressed_files_parquet_and_standard_input_read_like_plain_ones(lake, tmp_path, monkeypatch):
    (folder := tmp_path / "traces").mkdir()
    first, second, third = (json.dumps(chat(answer=each)).encode() + b"\n" for each in "abc")
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + first) + gzip.compress(first))
    (folder / "b.json.zst").write_bytes(pa.compress(second, "zstd", asbytes=True))
    (folder / "cut.jsonl.gz").write_bytes(gzip.compress(third)[:-20])
    (folder / "notes.txt").touch()
    parquet.write_table(pa.Table.from_pylist([chat(answer="d")]), folder / "d.parquet")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(third))))
    report = imported(lake, folder, Path("-"))
    assert (report.episodes, report.tool_calls, report.other_files, report.unread) == (5, 10, {".txt": 1}, {})
    assert [each.split(": ")[:2] for each in report.errors] == [[f"{folder}/cut.jsonl.gz", "damaged"]]
