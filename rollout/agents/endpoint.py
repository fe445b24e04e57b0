"""The agent behind an OpenAI-compatible endpoint. It gives no token ids, so it can be evaluated but not trained."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from tracelake.core.errors import TracelakeError
from tracelake.core.types import fingerprint
from tracelake.policy.backends.endpoint import ChatEndpoint, ReplyMessage
from tracelake.policy.backends.remote import InFlight
from tracelake.policy.chat.tool_calls import arguments_of, compacted, schemas
from tracelake.policy.config import EndpointConfig
from tracelake.rollout.agents.chat import ChatAgent, OverBudget, Prompt
from tracelake.rollout.calls import action_of
from tracelake.rollout.provenance import Player
from tracelake.sandbox.environment import Environment
from tracelake.stream.episode_events import ActionProposed, Message, RequestMessage, ToolCall

_SENT_BACK = {"reasoning_content", "reasoning", "reasoning_details", "extra_content"}
_Messages = list[dict[str, Any]]


class EndpointAgent(ChatAgent[_Messages]):
    options = frozenset({"stop", "tool_choice", "parallel_tool_calls", "response_format"})

    def __init__(self, config: EndpointConfig, temperature: float) -> None:
        super().__init__()
        self._endpoint, self.temperature = ChatEndpoint(config), temperature
        self.version = f"endpoint-{fingerprint(str(config.url), config.model)}"
        self._requests: InFlight[tuple[ActionProposed, _Messages]] = InFlight()
        self.woken, self._model = self._requests.woken, config.model

    def player(self, environment: Environment) -> Player:
        return Player("endpoint", self.version)

    def ask(self, prompt: Prompt[_Messages]) -> None:
        self._requests.submit(
            prompt.key, partial(self._turn, prompt, _continued(prompt.history or [], prompt.messages))
        )

    def answers(self) -> dict[str, tuple[ActionProposed, _Messages] | TracelakeError]:
        return self._requests.ended()

    def drop(self, key: str) -> None:
        self._requests.forget(key)

    def compacted(self, history: _Messages, opening: Sequence[Message], turns: int, note: str) -> _Messages:
        return compacted(history, opening, turns, note)

    def _turn(self, prompt: Prompt[_Messages], messages: _Messages) -> tuple[ActionProposed, _Messages]:
        body = {"messages": messages, "temperature": self.temperature, **prompt.options}
        tools = {"tools": schemas(prompt.tools)} if prompt.tools else {}
        asking = partial(self._endpoint.complete, body | tools, prompt.max_tokens, prompt.seed % 2**31)
        reply = prompt.episode.context.home.outages.outlast("the model server", asking)
        choice = reply.choices[0]
        more = dict(reply.usage or {}) | {"finish_reason": choice.finish_reason, "model": self._model}
        action = action_of(choice.message).model_copy(update=more)
        if (action.prompt_tokens or 0) >= prompt.episode.budget.context_tokens:
            raise OverBudget
        return action, [*messages, _as_message(action, choice.message, messages)]


def _continued(history: _Messages, new: Sequence[Message]) -> _Messages:
    """Results answer the calls before them in order."""
    messages = list(history)
    calls = iter(history[-1].get("tool_calls", ()) if history else ())
    for each in new:
        if isinstance(each, RequestMessage) and each.role == "assistant":
            messages.append(_as_message(ActionProposed(text=each.content, calls=each.calls), ReplyMessage(), messages))
            calls = iter(messages[-1].get("tool_calls", ()))
        elif each.role == "tool" and (call := next(calls, None)):
            messages.append({"role": "tool", "content": each.content, "tool_call_id": call["id"]})
        else:
            messages.append({"role": "user" if each.role == "tool" else each.role, "content": each.content})
    return messages


def _as_message(action: ActionProposed, said: ReplyMessage, before: _Messages) -> dict[str, Any]:
    """Providers want their reasoning, its signatures and their ids back as they sent them."""
    ids = [call["id"] for each in before for call in each.get("tool_calls", ())]
    # After a compaction, the count of calls would give an id that is still in use.
    first_step = 1 + max([len(ids), *(int(each[4:]) for each in ids if re.fullmatch(r"call[0-9]{5}", each))])
    calls = [
        {
            "id": f"call{step:05}",
            "type": "function",
            "function": {"name": call.tool or "unreadable", "arguments": _sendable(call)},
        }
        for step, call in enumerate(action.calls, first_step)
    ]
    for call, theirs in zip(calls, said.tool_calls or (), strict=False):
        call |= {name: value for name in ("id", "extra_content") if (value := getattr(theirs, name))}
    kept = said.model_dump(include=_SENT_BACK, exclude_none=True)
    if isinstance(said.content, list) and said.tool_calls:
        kept["content"] = [each.model_dump(exclude_unset=True) for each in said.content]
    return {"role": "assistant", "content": action.text, **kept} | ({"tool_calls": calls} if calls else {})


def _sendable(call: ToolCall) -> str:
    """Servers refuse a history whose arguments are not JSON, which would turn the agent's slip into their failure."""
    return "{}" if arguments_of(call) is None else call.arguments
