import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracelake.policy.chat.tool_calls import named_call, parse_turn, write_turn
from tracelake.stream.episode_events import ActionProposed

PIECES = st.sampled_from(["<tool_call>", "</tool_call>", "<think>", "</think>", '{"name": "a"', "}", '"', "[", "\\"])
NOISE = st.lists(PIECES | st.text(max_size=4), max_size=12).map("".join)
CALLS = st.builds(named_call, st.text(min_size=1, max_size=5), st.dictionaries(st.text(max_size=3), NOISE, max_size=3))


@given(st.lists(CALLS, max_size=3), st.sampled_from([None, "Let me look."]), st.sampled_from(["", "Looking."]))
def test_what_is_written_is_read_back(calls, reasoning, text):
    action = ActionProposed(text=text, reasoning=reasoning, calls=tuple(calls))
    assert parse_turn(write_turn(action)) == action


@given(NOISE)
def test_any_completion_is_a_turn_whose_sound_calls_are_json(completion):
    for call in parse_turn(completion).calls:
        assert call.malformed or json.loads(call.arguments) is not None


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"name": "a"', "missing"),
        ("{name: a}</tool_call>", "not JSON"),
        ('{"arguments": {}}</tool_call>', '"name"'),
        ('{"name": "a", "arguments": {"x": NaN}}</tool_call>', "not JSON"),
        ('{"a":' * 50_000 + "</tool_call>", "not JSON"),
    ],
    ids=range(5),
)
def test_a_malformed_call_is_kept_with_its_cause(body, cause):
    [call] = parse_turn("<tool_call>" + body).calls
    assert cause in call.malformed


def test_a_call_inside_reasoning_is_not_made():
    call = '<tool_call>{"name": "a"}</tool_call>'
    for prompt, completion in (
        ("", f"<think>{call}</think>"),
        ("<think>\n", f"{call}</think>"),
        ("", f"<think>{call}"),
    ):
        turn = parse_turn(completion, prompt)
        assert (turn.calls, turn.reasoning) == ((), call)
