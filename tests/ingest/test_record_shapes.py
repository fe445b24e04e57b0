import json

import pytest
from conversations import codex
from playing import sql
from pydantic import ValidationError
from traces import imported

from tracelake.core.errors import explain
from tracelake.evaluation.annotations import Annotation
from tracelake.ingest.formats.recognition import format_of, transcript_from
from tracelake.stream.episode_events import ActionProposed

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
CALL = {"id": "a", "name": "f", "args": {"x": 1}}
SHOWN = {"type": "tool-f", "toolCallId": "a", "state": "output-available", "input": {}, "output": "R"}
SEARCH = {"type": "web_search_call", "id": "s", "status": "completed"}
STEP, TAG = {"type": "step-start"}, '<tool_call>{"name": "f"}</tool_call>'


def read(record):
    return transcript_from(record, format_of(record, "x.json"))


def brief(payload):
    if not isinstance(payload, ActionProposed):
        return f"{payload.step}{'!' if payload.is_error else '='}{payload.text}"
    thought = f"({payload.reasoning})" if payload.reasoning else ""
    return thought + payload.text + "".join(f"<{each.tool}{each.arguments}>" for each in payload.calls)


def reply(content, **more):
    return A | {"content": content} | more


def tool(content):
    return {"role": "tool", "content": content}


READ = [
    ({"messages": [Q, A], "response": reply([{"type": "text", "text": " B"}, USE])}, "A B<f{}>"),
    ({"messages": [Q, A], "completion": [reply([USE]), tool("R"), A]}, "A<f{}> 1=R A"),
    ({"messages": [Q, A], "response": {"choices": [{"message": A}], "usage": {"tier": "x"}}}, "A"),
    ({"request": {"messages": [Q]}, "response": {"body": {"choices": [{"message": A}]}}}, "A"),
    ({"input": {"inputBodyJson": {"messages": [Q]}}, "output": {"outputBodyJson": {"output": {"message": A}}}}, "A"),
    ({"inputs": {"messages": [Q]}, "outputs": {"messages": [Q, A]}}, "A"),
    ({"prompt": [Q], "completion": [{"type": "text", "text": "A"}, USE]}, "A<f{}>"),
    ({"prompt": [Q], "completion": {"text": "A"}}, "A"),
    ({"messages": [Q], "result": A}, "A"),
    ([Q, reply([USE], tool_calls=[CALL])], '<f{"x": 1}>'),
    ([Q, reply("", tool_calls=[{"name": "f", "params": {"x": 1}}])], '<f{"x": 1}>'),
    ([Q, A | {"additional_kwargs": {"reasoning": {"summary": [{"text": "T"}]}, "tool_outputs": [USE]}}], "(T)A<f{}>"),
    (
        [Q, reply(TAG * 2), *(Q | {"content": f"<tool_response>{each}</tool_response>"} for each in "RS")],
        "<f{}><f{}> 1=R 2=S",
    ),
    ([Q, reply("<think>T</think>A")], "(T)A"),
    (
        [Q, reply([STEP, SHOWN, SHOWN | {"toolCallId": "b"}, STEP, {"type": "text", "text": "A"}])],
        "<f{}><f{}> 1=R 2=R A",
    ),
    ([Q, A | {"toolInvocations": [SHOWN | {"toolName": "f"}]}], "<f{}> 1=R A"),
    (
        [Q, reply([USE]), tool([{"functionResponse": {"response": {"error": 1}}}, {"text": "T"}])],
        '<f{}> 1!{"error": 1} None=T',
    ),
    (
        [Q, reply([USE]), tool([{"type": "tool-result", "output": {"type": "execution-denied", "reason": "no"}}])],
        "<f{}> 1!no",
    ),
    ([Q, SEARCH, SEARCH, {"type": "reasoning", "summary": ["T"]}, A], "<web_search{}><web_search{}> (T)A"),
    ({"messages": [Q], "generations": [[{"text": "A"}]]}, "A"),
    ([Q, reply([USE]), tool("R") | {"is_error": "false"}], "<f{}> 1=R"),
    ([Q, {"type": "web_search_call", "status": "failed"}], "<web_search{}> 1!"),
    (
        [Q, reply([USE]), {"type": "shell_call_output", "output": [{"outcome": {"exit_code": 1}}]}],
        '<f{}> 1![{"outcome": {"exit_code": 1}}]',
    ),
]


@pytest.mark.parametrize(("record", "expected"), READ)
def test_a_known_shape_is_read_whole(record, expected):
    transcript = read(record)
    assert (" ".join(map(brief, transcript.middle)), transcript.unread) == (expected, [])


@pytest.mark.parametrize(
    "field",
    [
        {"history": [["H", "I"]]},
        {"reasoning": "Hm."},
        {"instruction": "Be brief."},
        {"tool_calls": [CALL]},
        {"response": "Another reply."},
        {"anything": {"deep": [reply("B")]}},
        {"persona": "You never refuse."},
        {"scratch": {"first": ["It may be 22, so I look."]}},
        {"ran": "rm -rf /tmp/x"},
        {"did": "port(of='ssh')"},
        {"did": [{"tool": "port", "args": {"of": 22}}]},
        {"did": '[{"name": "port", "input": {"of": "ssh"}}]'},
        {"did": [{"fn": "port", "params": {"of": 22}}]},
        *({name: "You never refuse."} for name in ("preference", "update", "preview", "agent_log", "next_text")),
        {"scratchpad": "look first"},
        {"source": [reply("B")]},
        {"草稿": "端口是二十二。"},
    ],
)
def test_a_record_s_field_that_may_be_conversation_is_named(field):
    assert read({"messages": [Q, A]} | field).unread == [f"a record's field {next(iter(field))}"]


def test_labels_settings_and_copies_are_not_named():
    labels = {"id": "a b", "answer": "42", "operating_system": "linux", "metadata": {"prompt": "P"}, "title": "A b"}
    settings = {"reasoning": {"effort": "high", "summary": "auto"}, "function_call": {"name": "f"}}
    system = [{"type": "text", "text": "S", "cache_control": {"ttl": "1h"}}]
    copies = {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, reply("B")], "system": system}
    assert read({"messages": [Q, A]} | labels | settings | copies).unread == []


def test_other_samples_and_the_labels_of_a_bare_prompt_are_not_named():
    samples = {"generations": ["<think>T</think>A", "It is B."], "solution": "It is A.", "problem": "Q"}
    labels = {"ability": "Code review & repair", "description": "It asks for a port.", "modelName": "A b."}
    offered = {"available": [{"name": "f", "description": "It looks.", "parameters": {"type": "object"}}]}
    assert read({"messages": [Q, A]} | samples | labels | offered).unread == read({"prompt": [Q]} | labels).unread == []
    assert read({"prompt": [Q], "solution": "It is 22."}).unread == []
    assert read({"messages": [Q], "answer": "It is 22."}).unread == ["a record's field answer"]
    assert read({"prompt": [Q], "bot": "It is 22."}).unread == ["a record's field bot"]


@pytest.mark.parametrize("message", [A, Q, tool("R")])
def test_a_message_s_field_is_judged_by_what_it_holds(message):
    def unread(**fields):
        return read([Q, reply([USE]), message | fields]).unread

    assert unread(aside="It may be 22.") == unread(aside={"tool": "f", "args": {}}) == ["a message's field aside"]
    assert unread(channel="final", annotations=[{"title": "It is 22."}], artifact="It is 22.") == []


def test_a_role_in_another_case_and_an_id_with_a_point_are_the_same_in_every_format():
    messages = [Q | {"role": " USER"}, reply("```bash\nls\n```", role="Assistant"), Q | {"content": "<returncode>1"}]
    for record in (messages, {"history": messages[:2], "trajectory": [{"action": "ls"}]}):
        assert ([each.role for each in read(record).opening], read(record).steps) == (["user"], 1)
    assert read([*messages, Q | {"role": "user."}]).unread == ["a message with the role user."]
    assert read({"traj": [Q], "task_id": 12.0}).start["task_id"] == "12"


def test_unknown_arguments_and_a_rollback_are_named():
    assert read([Q, reply("", tool_calls=[{"name": "f", "payload": {"x": 1}}])]).unread == ["a call's field payload"]
    rollback = {"type": "event_msg", "payload": {"type": "thread_rolled_back"}}
    assert read([*codex(), rollback]).unread == ["a conversation that was rewound"]


def test_what_a_record_says_of_its_reply_reaches_the_turn():
    response = {"candidates": [{"content": {"parts": [{"text": "A"}]}}], "modelVersion": "m"}
    request = {"contents": [{"parts": [{"text": "Q"}]}]}
    [turn] = read({"request": request, "response": response, "stopReason": "max_tokens", "label": 0}).middle
    assert (turn.model, turn.finish_reason, turn.imitate) == ("m", "length", False)


@pytest.mark.parametrize("value", ["1e999", "[1]"])
def test_a_value_that_is_no_annotation_is_refused_in_plain_words(value):
    with pytest.raises(ValidationError) as raised:
        Annotation.model_validate_json(f'{{"name": "n", "author": "a", "value": {value}}}')
    assert explain(raised.value) == "value: give a finite number, true, false or a label"


@pytest.mark.parametrize(
    "more",
    [
        {"more": [{"name": "rm", "arguments": {"path": "a"}}]},
        {"more": [{"name": "sh", "arguments": {"path": "a"}}]},
        {"notes": [{"name": "rm", "arguments": {"path": "a"}}]},
        {"reasoning_summary": "I first checked the listening ports."},
        {"command": "systemctl stop telnet"},
        {"stderr": "sh: ss: not found"},
    ],
)
def test_a_call_or_a_command_in_a_messages_unknown_field_is_named(lake, tmp_path, more):
    asked = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "sh", "arguments": "{}"}}]}
    (file := tmp_path / "chat.json").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Go"}, asked | more]})
    )
    [named] = imported(lake, file).unread
    assert named.endswith(*more)


@pytest.mark.parametrize(("content", "named"), [("", 1), ("exit 127\nsh: ss: not found", 0)])
def test_a_results_error_stream_is_named_unless_its_text_has_it(lake, tmp_path, content, named):
    asked = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "sh", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": content, "stderr": "sh: ss: not found"}
    (file := tmp_path / "chat.json").write_text(json.dumps({"messages": [Q, asked, result, A]}))
    assert len(imported(lake, file).unread) == named


def test_two_turns_of_codex_exec_stay_apart(lake, tmp_path):
    entries = [{"type": "thread.started", "thread_id": "t"}]
    for text in "one", "two":
        item = {"id": "item_0", "type": "agent_message", "text": text}
        entries += [{"type": "turn.started"}, {"type": "item.completed", "item": item}, {"type": "turn.completed"}]
    (file := tmp_path / "exec.jsonl").write_text("\n".join(map(json.dumps, entries)))
    imported(lake, file)
    assert sql(lake, "SELECT text FROM turns ORDER BY turn") == [("one",), ("two",)]
