"""Real agent libraries, with nothing set but the addresses that an episode gives."""

import sys
from pathlib import Path

import pytest
from jailed_toy import JailedToy
from outside_agents import client_of, play_with
from playing import REPORT, SOLVE, play

from tracelake.environments.access_policy.environment import AccessPolicy
from tracelake.replay.reexecution import replay
from tracelake.replay.sources import Sources
from tracelake.sandbox.tools import call


async def agents_sdk(episode, streamed=False):
    import agents
    from agents.mcp import MCPServerStreamableHttp

    agents.set_tracing_disabled(True)
    system, task = (each["content"] for each in episode.messages)
    model = agents.OpenAIResponsesModel(episode.model, client_of(episode))
    async with MCPServerStreamableHttp({"url": episode.mcp_url}) as tools:
        agent = agents.Agent(name="fixer", instructions=system, model=model, mcp_servers=[tools])
        if streamed:
            async for _ in agents.Runner.run_streamed(agent, task).stream_events():
                pass
        else:
            await agents.Runner.run(agent, task)


async def agents_sdk_streamed(episode):
    await agents_sdk(episode, streamed=True)


async def langgraph(episode):
    from langchain.agents import create_agent
    from langchain.mcp import MCPAdapter
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=episode.model, base_url=episode.base_url, api_key=episode.api_key, streaming=True)
    async with MCPAdapter(episode.mcp_url) as adapter:
        await create_agent(model, await adapter.list_tools()).ainvoke({"messages": episode.messages})


async def anthropic_sdk(episode):
    from anthropic import AsyncAnthropic

    client = AsyncAnthropic(base_url=episode.base_url, api_key=episode.api_key)
    system, *messages = episode.messages
    functions = [each["function"] for each in episode.tools]
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]
    asked = {"model": episode.model, "max_tokens": 100, "system": system["content"], "tools": tools}
    while not episode.done:
        if len(messages) % 4 == 1:
            reply = await client.messages.create(messages=messages, **asked)
        else:
            async with client.messages.stream(messages=messages, **asked) as stream:
                reply = await stream.get_final_message()
        assert (reply.stop_reason, reply.usage.input_tokens, reply.usage.output_tokens) == ("tool_use", 100, 7)
        results = [
            {"type": "tool_result", "tool_use_id": each.id, "content": await episode.call(each.name, each.input)}
            for each in reply.content
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


@pytest.mark.parametrize(
    ("agent", "api"),
    [(agents_sdk, "responses"), (agents_sdk_streamed, "responses"), (langgraph, "chat"), (anthropic_sdk, "messages")],
)
def test_a_stock_agent_plays_as_the_built_in_loop_does(lake, agent, api):
    reference = play(lake, environment=AccessPolicy())
    record, seen = play_with(lake, agent, *(each.call for each in reference.steps()), environment=AccessPolicy())
    assert (record.ended.reward, record.exit, record.refusals) == (1, None, [])
    assert [each.observation for each in record.steps()] == [each.observation for each in reference.steps()]
    assert [(each.prefix, each.action.request.api) for each in record.turns] == [
        ("new", api),
        *[("continued", api)] * (len(reference.turns) - 1),
    ]
    told = [each["content"] for each in seen[-1]["messages"] if each["role"] == "tool"]
    assert told == [each.content for turn in reference.turns[:-1] for each in reference.replies(turn)]
    assert replay(lake, [record.id], Sources(lake), print).passed


def test_responses_go_on_from_an_id_and_stream_through_the_sdks_own_reader(lake):
    async def agent(episode):
        client, tools = client_of(episode), [{"type": "function", **each["function"]} for each in episode.tools]
        async with client.responses.stream(model="any", input="Go.", tools=tools, instructions="Be brief.") as stream:
            first = await stream.get_final_response()
        outputs = [
            {
                "type": "function_call_output",
                "call_id": each.call_id,
                "output": await episode.call(each.name, each.arguments),
            }
            for each in first.output
        ]
        asked = {"model": "any", "tools": tools, "instructions": "Be brief.", "previous_response_id": first.id}
        async with client.responses.stream(input=outputs[::-1], **asked) as stream:
            assert (await stream.get_final_response()).output_text == "Looks right."
        await episode.call(REPORT.tool, REPORT.arguments)

    record, seen = play_with(lake, agent, [SOLVE, call("look")], "Looks right.")
    assert record.ended.success and [each.prefix for each in record.turns] == ["new", "continued"]
    assert [(each["tool_call_id"], each["content"]) for each in seen[1]["messages"][3:]] == [
        ("up-1-0", "step 1: saved"),
        ("up-1-1", "step 2: nothing"),
    ]


def test_mini_swe_agent_plays_a_jailed_task_as_a_command(lake):
    quiet = "MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True"
    command = (
        f'{quiet} {Path(sys.executable).with_name("mini")} -y --exit-immediately -m openai/policy -t "$TRACELAKE_TASK"'
    )
    turns = [
        "printf done > work/answer; cat theirs/file",
        """tracelake-call shell '{"command": "check"}' """,
        f"tracelake-call report '{REPORT.arguments}'",
    ]
    record, seen = play_with(lake, command, *(call("bash", command=each) for each in turns), environment=JailedToy())
    assert record.ended.reward == 1, (record.ended, record.exit)
    assert "untouched" in seen[1]["messages"][-1]["content"]
    assert [len(record.own_calls(each)) for each in record.turns] == [1, 1, 1]
    assert [each.prefix for each in record.turns] == ["new", "continued", "continued"]
    assert replay(lake, [record.id], Sources(lake, {"jailed-toy": JailedToy()}), print).passed
