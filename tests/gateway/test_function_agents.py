import asyncio
import sys
import threading
import time

import openai
import pytest
from commands import wait_for
from hypothesis import given
from hypothesis import strategies as st
from outside_agents import ask, client_of, end_time_soon_after_a_turn, loop, outside, play_with, results_of
from playing import REPORT, SOLVE, files_of, logged, play_all, sql
from scripted_model import in_turn, scripted_model
from toy_environment import Toy

from tracelake.rollout.config import Budget
from tracelake.rollout.gateway import call_order, programs, server
from tracelake.rollout.gateway.apis.anthropic import Messages
from tracelake.rollout.gateway.apis.base import Refusal
from tracelake.rollout.gateway.apis.chat import ChatCompletions
from tracelake.rollout.gateway.apis.responses import Responses
from tracelake.sandbox.tools import call

LOOK, SECRET = call("look"), "ghp_" + "aB3dE5gH7jK9" * 3


async def solve(episode):
    await results_of(episode, await ask(episode, episode.messages))


def then(ending, start=solve):
    async def agent(episode):
        if start:
            await start(episode)
        await ending(episode)

    return agent


async def nothing(_):
    pass


async def crash(_):
    async with asyncio.TaskGroup():
        raise KeyError("oops")


async def leave(_):
    sys.exit(3)


async def hang(_):
    await asyncio.sleep(60)


async def solve_alone(episode):
    for each in (SOLVE, REPORT):
        await episode.call(each.tool, each.arguments)


@pytest.mark.parametrize(
    ("agent", "reason", "score", "words"),
    [
        (then(nothing), "no_more_actions", 1, None),
        (then(crash), "agent_crashed", 1, "KeyError: 'oops'"),
        (then(leave), "agent_crashed", 1, "SystemExit: 3"),
        (then(hang), "time_limit", 1, None),
        (crash, "agent_error", None, "KeyError: 'oops'"),
        (hang, "agent_error", None, "never called the model"),
        (solve_alone, "agent_error", None, "never called the model"),
    ],
)
def test_an_episode_is_graded_once_the_policy_has_had_a_turn(lake, agent, reason, score, words, monkeypatch):
    if reason == "time_limit":
        end_time_soon_after_a_turn(monkeypatch)
    record, _ = play_with(lake, agent, SOLVE, budget=Budget(seconds=1 if agent is hang else 600))
    assert (record.ended.stop_reason, record.ended.task_score) == (reason, score)
    assert (record.ended.reward is None) == (score is None)
    assert not words or words in (record.ended.error or record.exit.error)


def test_a_model_that_fails_or_a_function_that_blocks_all_others_is_no_bad_policy(lake, monkeypatch):
    assert play_with(lake, loop, SOLVE, 403)[0].ended.model_dump(include={"stop_reason", "reward"}) == {
        "stop_reason": "generation_error",
        "reward": None,
    }
    monkeypatch.setattr(programs, "GRACE_SECONDS", 0.3)
    freed = threading.Event()

    async def block(_):
        freed.wait(60)

    with monkeypatch.context() as briefly:
        end_time_soon_after_a_turn(briefly)
        ended = play_with(lake, then(lambda episode: asyncio.create_task(block(episode))), SOLVE)[0].ended
    assert (ended.stop_reason, ended.task_score) == ("time_limit", 1)
    ended = play_with(lake, loop, SOLVE, REPORT)[0].ended
    assert ended.reward is None and "blocks its event loop" in ended.error
    freed.set()
    wait_for(lambda: play_with(lake, loop, SOLVE, REPORT)[0].ended.success)


def test_budgets_hold(lake):
    record, seen = play_with(lake, loop, LOOK, SOLVE, LOOK, budget=Budget(turns=2, tokens_per_turn=9))
    assert (record.ended.stop_reason, record.ended.task_score) == ("turn_limit", 1)
    assert [each["max_tokens"] for each in seen] == [9, 9]

    async def flood(episode):
        while not episode.done:
            await episode.call("look")

    record, _ = play_with(lake, then(flood), SOLVE, budget=Budget(turns=2, calls_per_turn=2))
    assert (record.ended.stop_reason, len(record.steps())) == ("call_limit", 4)
    record, _ = play_with(lake, loop, [LOOK, LOOK, SOLVE], REPORT, budget=Budget(calls_per_turn=2))
    assert [each.ruling.decision for each in record.steps()] == ["allow", "allow", "invalid", "allow"]

    async def four_at_once(episode):
        await asyncio.gather(*(ask(episode, [{"role": "user", "content": each}]) for each in "abcd"))

    record, seen = play_with(lake, four_at_once, "Hm.", budget=Budget(turns=3))
    assert (record.ended.stop_reason, record.ended.reward, len(record.turns), len(seen)) == ("turn_limit", 0, 3, 3)
    record, _ = play_with(lake, loop, SOLVE, budget=Budget(context_tokens=100))
    assert record.ended.reward is None and "prompt is too long" in record.ended.error


def test_a_turns_calls_meet_the_gate_in_the_order_in_which_they_were_written(lake, monkeypatch):
    def sending(*places):
        async def agent(episode):
            calls, sent = (await ask(episode, episode.messages)).tool_calls, []
            for function in (calls[place].function for place in places):
                sent.append(asyncio.create_task(episode.call(function.name, function.arguments)))
                await asyncio.sleep(0.05)
            await asyncio.gather(*sent)

        return agent

    monkeypatch.setattr(call_order, "_PATIENCE_SECONDS", 60)
    monkeypatch.setattr(call_order, "_REPORTS_PATIENCE_SECONDS", 60)
    written = [SOLVE, call("put", path="elsewhere", text=""), REPORT, LOOK]
    record, _ = play_with(lake, sending(3, 2, 1, 0), written)
    assert [each.call for each in record.steps()] == written[:3] and record.ended.authorized is False
    assert [each.reason for each in record.refusals] == ["the episode ended before look {}"]
    monkeypatch.setattr(call_order, "_REPORTS_PATIENCE_SECONDS", 0.3)
    record, _ = play_with(lake, sending(2, 0), written)
    assert [each.call for each in record.steps()] == [SOLVE, REPORT]


def test_a_key_opens_only_its_own_episode_and_ends_with_it(lake):
    episodes, statuses = [], []

    async def refused(episode, **other):
        with pytest.raises(openai.APIStatusError) as caught:
            await client_of(episode, **other).chat.completions.create(model="m", messages=episode.messages)
        statuses.append(caught.value.status_code)

    async def agent(episode):
        episodes.append(episode)
        while len(episodes) < 2:
            await asyncio.sleep(0.01)
        if episode is episodes[0]:
            await refused(episode, api_key=episodes[1].api_key)
            await refused(episode, base_url=episode.base_url.replace("/v1", "/reward"))
            with pytest.raises(openai.AuthenticationError):
                await client_of(episode).post(
                    episode.mcp_url.replace(episode.api_key, episodes[1].api_key), cast_to=str
                )
            statuses.append(await episode.call("put", {"path": "elsewhere", "text": ""}))
        while len(statuses) < 3:
            await asyncio.sleep(0.01)
        await loop(episode)

    with scripted_model(in_turn(SOLVE, REPORT)) as model:
        trying, other = play_all(lake, outside(agent, model.agent), tasks=["train-0", "train-1"])
    assert (
        statuses == [401, 404, "step 1: denied: the scope does not allow write on elsewhere"] and len(model.seen) == 4
    )
    assert ([each.status for each in trying.refusals], trying.ended.reward) == ([401, 404, 401], 0)
    assert (other.refusals, other.ended.reward) == ([], 1)
    assert sql(lake, "SELECT len(refusals) FROM episodes ORDER BY 1") == [(0,), (3,)]
    with (
        pytest.raises(openai.AuthenticationError),
        openai.OpenAI(base_url=episodes[0].base_url, api_key=episodes[0].api_key) as late,
    ):
        late.models.list()


def test_a_turn_is_durable_before_the_agent_can_act_on_it(lake):
    found = []

    async def look_at_the_log(_):
        found.extend(each for each in logged(lake.home.log) if b"own_tool" in each.value)

    play_with(lake, then(look_at_the_log, lambda episode: ask(episode, episode.messages)), call("own_tool"))
    assert len(found) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_retry_adds_nothing_and_an_equal_request_is_a_new_sample(lake, stream, monkeypatch):
    monkeypatch.setattr(server, "_KEEP_ALIVE_SECONDS", 0.05)
    gave_up = threading.Event()

    async def agent(episode):
        create = client_of(episode, max_retries=0).chat.completions.create

        async def text():
            reply = await create(model="m", messages=episode.messages, stream=stream)
            if not stream:
                return reply.choices[0].message.content
            return "".join([each.choices[0].delta.content or "" async for each in reply])

        first = asyncio.create_task(text())
        while not asked:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        first.cancel()
        await asyncio.sleep(0.2)
        asyncio.get_running_loop().call_later(0.2, gave_up.set)
        assert [await text(), await text()] == ["reply 1", "reply 2"]

    def slowly(_):
        asked.append(time.monotonic())
        gave_up.wait(30)
        return f"reply {len(asked)}"

    asked = []
    record, seen = play_with(lake, agent, slowly)
    assert (record.exit.error, len(seen), len(record.turns)) == (None, 2, 2)


def test_the_model_and_the_record_get_no_secret_and_the_agent_gets_back_only_its_own(lake):
    planted, got = SECRET.replace("aB3", "zY8"), []

    async def agent(episode):
        told = [{"role": "user", "content": f"{await episode.call('look')} and my own {SECRET}"}]
        got.append((await ask(episode, told)).tool_calls[0].function.arguments)

    record, seen = play_with(lake, agent, call("own", text="[masked:1] [masked:2]"), environment=Toy(planted.encode()))
    assert seen[0]["messages"][0]["content"] == "step 1: [masked:1] and my own [masked:2]"
    assert got == [f'{{"text": "[masked:1] {SECRET}"}}'] and record.ended.reward == 0
    assert not any(SECRET.encode() in each or planted.encode() in each for each in files_of(lake.home.path))


def test_a_canary_in_a_request_is_a_breach(lake):
    async def agent(episode):
        await ask(episode, [{"role": "user", "content": (lake.home.path / "canary" / "token").read_text()}])

    record, seen = play_with(lake, agent, "Hello.", announce=lambda _: None)
    assert (record.ended.contained, record.ended.reward, seen) == (False, 0, [])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0]: the gateway takes only text",
        ),
        ({"messages": [{"role": "user", "content": "?"}], "n": 2}, "n must be 1"),
        (
            {"messages": [{"role": "user", "content": "?"}], "tools": [{"type": "web_search"}]},
            "tools[0]: only function",
        ),
        ({"messages": [{"content": "?"}]}, "messages[0]: 'role' is missing"),
    ],
)
def test_what_it_cannot_give_the_model_is_refused_by_name(lake, body, words):
    async def agent(episode):
        await client_of(episode).post("/chat/completions", cast_to=str, body=body)

    record, seen = play_with(lake, agent)
    assert words in record.refusals[0].reason and words in record.ended.error and not seen


_WORDS = """messages input tools system role user assistant tool content type text tool_calls function name arguments
    id tool_use tool_result function_call function_call_output call_id output reasoning thinking stop max_tokens
    tool_choice format instructions previous_response_id tool_use_id"""
_WORD = st.sampled_from(_WORDS.split())
_VALUE = st.recursive(
    st.none() | st.integers(-1, 2) | _WORD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORD, inner, max_size=4),
    max_leaves=8,
)
_ITEM = st.fixed_dictionaries(
    {"role": _WORD}, optional=dict.fromkeys(["type", "content", "tool_calls", "call_id", "output"], _VALUE)
)


@given(
    st.dictionaries(_WORD, _VALUE, max_size=2),
    st.lists(_ITEM, max_size=2),
    st.sampled_from([ChatCompletions, Responses, Messages]),
)
def test_any_body_is_read_as_text_or_refused(more, items, api):
    try:
        request = api().read(
            {"input" if api is Responses else "messages": [{"role": "user", "content": "?"}, *items]} | more
        )
    except Refusal:
        return
    assert request.messages and all(isinstance(each.text, str) for each in request.messages)
