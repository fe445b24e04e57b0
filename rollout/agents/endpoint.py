"""The agent behind an OpenAI-compatible endpoint. It gives no token ids, so it can be evaluated but not trained."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tracelake.core.errors import TracelakeError
from tracelake.core.types import derive_seed, fingerprint
from tracelake.policy.backends.endpoint import ChatEndpoint, ReplyMessage, TooLong
from tracelake.policy.backends.remote import InFlight
from tracelake.policy.chat.tool_calls import arguments_of, schemas
from tracelake.policy.config import EndpointConfig
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.calls import action_of
from tracelake.rollout.episode import Episode
from tracelake.rollout.provenance import Player
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.stream.episode_events import ActionProposed, ToolCall

_OUT_OF_CONTEXT = Stop("truncated", "context_limit")
_SENT_BACK = {"reasoning_content", "reasoning", "reasoning_details", "extra_content"}


class EndpointAgent(Agent):
    def __init__(self, config: EndpointConfig, temperature: float) -> None:
        self._endpoint, self._temperature = ChatEndpoint(config), temperature
        self.version = f"endpoint-{fingerprint(str(config.url), config.model)}"
        self._messages: dict[str, list[dict[str, Any]]] = {}
        self._requests: InFlight[ActionProposed | Stop] = InFlight()

    def player(self, environment: Environment) -> Player:
        return Player("endpoint", self.version)

    def act(self, episodes: Sequence[Episode]) -> list[ActionProposed | Stop | None]:
        for episode in episodes:
            if episode.id not in self._requests:
                self._requests.submit(episode.id, partial(self._turn, episode, self._conversation(episode)))
        ended = self._requests.ended()
        return [_settled(episode, ended.get(episode.id)) for episode in episodes]

    def forget(self, episode: Episode) -> None:
        self._messages.pop(episode.id, None)
        self._requests.forget(episode.id)

    def _conversation(self, episode: Episode) -> list[dict[str, Any]]:
        messages = self._messages.setdefault(episode.id, episode.messages)
        call_ids = iter([each["id"] for each in messages[-1].get("tool_calls", ())])
        for reply in episode.replies:
            messages.append(reply.model_dump() | ({"tool_call_id": next(call_ids)} if reply.role == "tool" else {}))
        return messages

    def _turn(self, episode: Episode, messages: list[dict[str, Any]]) -> ActionProposed | Stop:
        body = {"messages": messages, "tools": schemas(episode.started.tools), "temperature": self._temperature}
        seed = derive_seed(episode.assignment.seed, episode.turns) % 2**31
        try:
            reply = self._endpoint.complete(body, episode.budget.tokens_per_turn, seed)
        except TooLong:
            # Filling the context is the agent's doing, so it is graded like any other limit. A long task is not.
            if episode.turns:
                return _OUT_OF_CONTEXT
            raise
        choice = reply.choices[0]
        more = dict(reply.usage or {}) | {"finish_reason": choice.finish_reason}
        action = action_of(choice.message).model_copy(update=more)
        if (action.prompt_tokens or 0) >= episode.budget.context_tokens:
            return _OUT_OF_CONTEXT
        messages.append(_as_message(action, choice.message, len(episode.steps) + 1))
        return action


def _settled(episode: Episode, result: ActionProposed | Stop | TracelakeError | None) -> ActionProposed | Stop | None:
    if isinstance(result, TracelakeError):
        episode.fail("generation", result)
        return episode.stop
    return result


def _as_message(action: ActionProposed, said: ReplyMessage, first_step: int) -> dict[str, Any]:
    """Providers want their reasoning, its signatures and their ids back as they sent them."""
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
