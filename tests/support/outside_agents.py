"""Agents that stand outside the episode, and playing with them."""

import asyncio
import json

from openai import AsyncOpenAI
from playing import play
from scripted_model import in_turn, scripted_model

from tracelake.rollout.config import AgentSettings
from tracelake.rollout.episode import Episode
from tracelake.rollout.gateway.agent import driven_by, open_program

_CLIENT = AsyncOpenAI(api_key="none yet")


def outside(agent, model, *mounts):
    """`agent` is a function or a command."""
    given = {"agent_command": agent, "agent_mounts": mounts} if isinstance(agent, str) else {"agent": "a:test"}
    return driven_by(open_program(AgentSettings(**given), {"a:test": agent}), model)


def play_with(lake, agent, *turns, mounts=(), **options):
    """Returns the record, and the requests that the scripted model got."""
    with scripted_model(turns[0] if turns and callable(turns[0]) else in_turn(*turns)) as model:
        return play(lake, outside(agent, model.agent, *mounts), **options), model.seen


def client_of(episode, **options):
    return _CLIENT.with_options(**{"base_url": episode.base_url, "api_key": episode.api_key} | options)


async def ask(episode, messages, **options):
    options = {"tools": episode.tools, "model": episode.model} | options
    return (await client_of(episode).chat.completions.create(messages=messages, **options)).choices[0].message


async def results_of(episode, message):
    calls = message.tool_calls or ()
    texts = await asyncio.gather(*(episode.call(each.function.name, each.function.arguments) for each in calls))
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text} for call, text in zip(calls, texts, strict=True)
    ]
    return results or [{"role": "user", "content": "Go on."}]


async def loop(episode):
    messages = episode.messages
    while not episode.done:
        message = await ask(episode, messages)
        messages += [message, *await results_of(episode, message)]


async def tangled(episode):
    """A retry, two sub-agents at once, parallel calls, two ways on from one turn, and a compaction."""
    opening = episode.messages
    first = await ask(episode, opening, temperature=0.123, top_p=0.5)
    again = await ask(episode, opening, temperature=0.123, top_p=0.5, extra_headers={"x-stainless-retry-count": "1"})
    assert again == first
    helpers = [[{"role": "system", "content": f"Helper {name}."}, *opening[1:]] for name in "AB"]
    await asyncio.gather(*(ask(episode, each) for each in helpers))
    await asyncio.gather(episode.call("look"), episode.call("refuse"))
    echoed = first.model_dump(exclude_none=True)
    for call in echoed.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=1, sort_keys=True)
    results = [each for each in first.tool_calls or () if each.function.name != "report"]
    history = [*opening, echoed, *await results_of(episode, first.model_copy(update={"tool_calls": results}))]
    await ask(episode, [*history, {"role": "user", "content": "Sum up."}])
    await ask(episode, history)
    await ask(
        episode, [*opening, {"role": "assistant", "content": "So far: a file."}, {"role": "user", "content": "Go."}]
    )


def end_time_soon_after_a_turn(monkeypatch):
    """A short budget could run out before the first turn, on a busy machine."""
    propose = Episode.propose

    def propose_late(episode, action):
        propose(episode, action)
        episode._ends_at -= episode.seconds_left - 1.5

    monkeypatch.setattr(Episode, "propose", propose_late)
