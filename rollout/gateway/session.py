"""One episode of an outside agent, on the scheduler's side: its requests become turns and steps."""

import json
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic

from pydantic_core import to_json

from tracelake.core.errors import TracelakeError
from tracelake.core.masking import PLACEHOLDER, restored
from tracelake.policy.backends.endpoint import TooLong
from tracelake.policy.chat.tool_calls import CLOSE, OPEN, arguments_of, write_turn
from tracelake.rollout.agents.chat import OUT_OF_CONTEXT, ChatAgent, History, OverBudget, Prompt
from tracelake.rollout.calls import as_recorded
from tracelake.rollout.episode import FINISHED, OUT_OF_TURNS, Episode
from tracelake.rollout.gateway.apis.base import Call, Refusal, Reply, Said
from tracelake.rollout.gateway.call_order import CallOrder
from tracelake.rollout.gateway.link import GatedCall, Item, Link, ModelCall, Result
from tracelake.rollout.gateway.programs import Program
from tracelake.rollout.gateway.tree import Match, Node, Tree
from tracelake.rollout.scoring import Stop
from tracelake.stream.episode_events import (
    ActionProposed,
    AgentExited,
    ModelRequest,
    RequestMessage,
    RequestRefused,
    ToolCall,
    ToolSpec,
)

_MAX_REFUSALS, _MAX_NOTE_CHARS = 200, 4000
_MOST_BYTES_A_TOKEN, _SPARE_BYTES = 64, 2**18
_CRASHED = Stop("truncated", "agent_crashed")
Delivery = Callable[[], None]
"""Hands the agent a reply, once its turn is durable."""


@dataclass(frozen=True)
class _Asked(Generic[History]):
    call: ModelCall
    match: Match[History]
    request: ModelRequest


class AgentSession(Generic[History]):
    def __init__(self, episode: Episode, model: ChatAgent[History], program: Program, wake: Callable[[], None]) -> None:
        self._episode, self._model, self.link = episode, model, Link(episode.id, episode.started, wake)
        self.asked: dict[str, _Asked[History]] = {}
        self.answered: dict[str, tuple[ActionProposed, History] | TracelakeError] = {}
        """By the model's key. They wait here while one of the episode's tools is running."""
        self.keys: list[str] = []
        self._tree, self._calling = Tree[History](), list[GatedCall]()
        self._order, self._excess = CallOrder(episode.budget.calls_per_turn), list[ModelCall]()
        self._requests = self._turns = self._branches = self._refusals = 0
        self._last_refusal: Refusal | None = None
        self._exit: AgentExited | None = None
        self._gated = {each.name for each in episode.started.tools}
        self._own_secrets: dict[str, str] = {}
        self._masked = {each.content: each.content for each in episode.started.messages}
        self._hint = program.hint
        if episode.budget.compact:
            episode.context.warn_once("budget.compact", "an outside agent compacts its own context", "it has no effect")
        episode.release = self._release
        self.run = program.start(self.link, episode)

    @property
    def has_work(self) -> bool:
        return bool(self.link.inbox or self.answered or self._calling or self._order.is_due)

    def advance(self, deliveries: list[Delivery]) -> ToolCall | None:
        """Take in all that has come, up to the next call for the gate."""
        episode = self._episode
        self._answer_the_call()
        while self.answered and not episode.stop:
            deliveries += self._take_turn(key := next(iter(self.answered)), self.answered.pop(key))
        while not episode.stop:
            if self._order.is_due and len(episode.steps) >= episode.budget.turns * episode.budget.calls_per_turn:
                episode.stop = Stop("truncated", "call_limit")
            elif sent := self._order.take():
                self._calling.append(sent)
                return sent.call
            elif self.link.inbox:
                self._take_in(self.link.inbox.popleft())
            elif self._excess and not self.asked:
                episode.stop = OUT_OF_TURNS
            else:
                break
        return None

    def _take_in(self, item: Item) -> None:
        match item:
            case GatedCall():
                self._order.add(item)
            case ModelCall() if self._turns + len(self.asked) >= self._episode.budget.turns:
                # The episode ends once the requests that fit have been answered.
                self._excess.append(item)
            case ModelCall():
                self._ask(item)
            case _:
                self._note(item)

    def _answer_the_call(self) -> None:
        if self._calling:
            replies, steps = self._episode.replies, self._episode.steps
            self._masked |= {each.content: each.content for each in replies}
            result = (
                Result(replies[0].content, steps[-1].is_error) if replies else Result("the environment failed", True)
            )
            self._calling.pop().reply.set_result(result)

    def _ask(self, call: ModelCall) -> None:
        episode, model, given = self._episode, self._model, call.request
        # Masking and encoding take long, and other episodes wait meanwhile.
        if given.size > _MOST_BYTES_A_TOKEN * episode.budget.context_tokens + _SPARE_BYTES:
            self._refuse(call, OverBudget())
            return
        parent = (match := self._tree.find(given)).parent
        most = min(given.max_tokens or episode.budget.tokens_per_turn, episode.budget.tokens_per_turn)
        options = {name: value for name, value in given.settings.items() if name in model.options}
        used = options | {"temperature": model.temperature, "top_p": 1, "max_tokens": most}
        wanted = given.settings | {"max_tokens": given.max_tokens or most}
        tools = self._masked_tools(given.tools)
        request = ModelRequest(
            api=given.api,
            parent=parent.turn if parent else None,
            messages=tuple(map(self._as_recorded, match.new)),
            # Before the first turn, replies in a prompt are only examples.
            rewrites=match.has_unknown_reply and self._turns > 0,
            tools=None if parent or tools == episode.started.tools else tools,
            ignored=episode.placeholders.mask_values(
                {name: each for name, each in wanted.items() if used.get(name) != each}
            ),
        )
        if episode.stop:
            self.link.turn_away(call)
            return
        if not (key := parent and parent.key):
            self.keys.append(key := f"{episode.id}/{len(self.keys)}")
        if parent:
            parent.key = None
            self._order.forget(parent.turn)
        self.asked[key] = _Asked(call, match, request)
        history, self._requests = parent.history if parent else None, self._requests + 1
        try:
            model.ask(Prompt(key, episode, self._requests - 1, history, request.messages, tools, most, options))
        # A chat template is code, and what an agent sends must not be able to stop the worker with it.
        except Exception as error:
            self._refuse(self.asked.pop(key).call, error)

    def _take_turn(self, key: str, answer: tuple[ActionProposed, History] | TracelakeError) -> Iterator[Delivery]:
        episode = self._episode
        if isinstance(answer, TooLong):
            self._refuse(self.asked.pop(key).call, answer)
            return
        if isinstance(answer, TracelakeError):
            episode.fail_to_generate(answer)
            return
        asked, (action, history) = self.asked.pop(key), answer
        parent, recorded = asked.match.parent, as_recorded(action, episode.placeholders)
        branch = parent.branch if parent else self._branches
        self._branches, self._turns, self._last_refusal = max(self._branches, branch + 1), self._turns + 1, None
        request = asked.request.model_copy(update={"calls": recorded.calls})
        agent = f"branch {branch}" if branch else None
        episode.propose(recorded.model_copy(update={"calls": (), "request": request, "agent": agent}))
        reply = self._reply(action, asked.call.request.settings.get("stop"))
        said = Said("assistant", reply.text, calls=reply.calls)
        self._tree.add(asked.match, said, Node(episode.turns, history, branch, key))
        self._order.expect(episode.turns, (each for each in reply.calls if each.tool in self._gated))
        yield partial(asked.call.reply.set_result, reply)

    def _reply(self, action: ActionProposed, stops: object) -> Reply:
        """As a stock server would give it: a call that cannot be read stays in the text."""
        text, calls = action.text, []
        for call in action.calls:
            if call.malformed or arguments_of(call) is None:
                text += (
                    f"{OPEN}\n{call.arguments}\n{CLOSE}"
                    if call.malformed
                    else write_turn(ActionProposed(calls=(call,)))
                )
            else:
                # The gate puts secrets back for the task's tools.
                hidden = {} if call.tool in self._gated else self._own_secrets
                arguments = restored(call.arguments, hidden, lambda secret: json.dumps(secret)[1:-1])
                calls.append(Call(f"call_{secrets.token_hex(8)}", call.tool, arguments))
        for stop in stops if isinstance(stops, list) else ():
            text = text.partition(stop)[0]
        counts = action.prompt_tokens or 0, action.completion_tokens or 0
        return Reply(
            restored(text, self._own_secrets), action.reasoning, tuple(calls), action.finish_reason == "length", *counts
        )

    def _as_recorded(self, said: Said) -> RequestMessage:
        calls = tuple(ToolCall(arguments=self._mask(each.arguments), tool=self._mask(each.tool)) for each in said.calls)
        reasoning = said.reasoning and self._mask(said.reasoning)
        return RequestMessage(role=said.role, content=self._mask(said.text), reasoning=reasoning, calls=calls)

    def _masked_tools(self, tools: list[ToolSpec]) -> tuple[ToolSpec, ...]:
        masked = self._mask(spelled := to_json(tools).decode())
        return tuple(tools if masked == spelled else map(ToolSpec.model_validate, json.loads(masked)))

    def _mask(self, text: str) -> str:
        """The model and the record get placeholders. The agent gets back the secrets that it sent, and no others."""
        if text in self._masked:
            return self._masked[text]
        self._episode.check_for_canaries(text)
        if (masked := self._episode.placeholders.mask_written(text)) != text:
            added = {each[0] for each in PLACEHOLDER.finditer(masked) if each[0] not in text}
            self._own_secrets |= {each: self._episode.placeholders.secrets[each] for each in added}
        return self._masked.setdefault(text, masked)

    def _refuse(self, call: ModelCall, error: Exception) -> None:
        """An agent may answer a full context by compacting it."""
        refusal = Refusal(str(error))
        if isinstance(error, TooLong):
            refusal = Refusal.of(400, "context_length_exceeded", f"prompt is too long: {error}")
        self._note(RequestRefused(status=refusal.status, reason=str(refusal)))
        self._last_refusal = refusal
        call.reply.set_result(refusal)

    def _note(self, item: Item) -> None:
        episode = self._episode

        def fit(text: str) -> str:
            episode.check_for_canaries(text)
            return episode.placeholders.mask(text)[-_MAX_NOTE_CHARS:]

        match item:
            case RequestRefused() if self._refusals < _MAX_REFUSALS:
                episode.add(refused := item.model_copy(update={"reason": fit(item.reason)}), sign=True)
                self._refusals, self._last_refusal = self._refusals + 1, Refusal(refused.reason)
                if self._refusals == _MAX_REFUSALS:
                    episode.stop = episode.stop or Stop("truncated", "refusal_limit")
            case GatedCall(call=call):
                self._note(RequestRefused(status=410, reason=f"the episode ended before {call.tool} {call.arguments}"))
            case AgentExited():
                self._exit = AgentExited(error=item.error and fit(item.error), output=fit(item.output))
                episode.add(self._exit)
                episode.stop = episode.stop or self._stop_after(self._exit)
            case Exception():
                episode.fail("agent", item)

    def _stop_after(self, exited: AgentExited) -> Stop:
        """What the model wrote may have caused a crash, so a crash is no way out of being graded."""
        if not exited.error:
            return FINISHED
        if self._last_refusal and self._last_refusal.code == "context_length_exceeded":
            return OUT_OF_CONTEXT
        if self._turns:
            cause = f"{self._episode.id}: {exited.error[:500]}"
            self._episode.context.warn_once("agent", cause, "the agent crashed, and its episode is graded as it stands")
        return _CRASHED

    def _release(self) -> None:
        episode, waiting = self._episode, [*self._order.held, *self._excess, *self.link.close()]
        self._answer_the_call()
        for item in [*(each.call for each in self.asked.values()), *waiting]:
            self.link.turn_away(item)
        self.asked.clear()
        self._order.held.clear()
        last_words = self.run.stop(is_late=bool(episode.stop and episode.stop.reason == "time_limit"))
        if episode.stop is None:
            return
        has_exited = self._exit or any(isinstance(each, AgentExited) for each in waiting)
        for item in [*waiting, *([] if has_exited or not last_words else [last_words])]:
            self._note(item)
        if not self._turns and episode.stop.status != "failed" and episode.safety.breach is None:
            episode.fail("agent", TracelakeError(f"the agent got no turn from the policy: {self._why_no_turn()}"))

    def _why_no_turn(self) -> str:
        causes = [str(self._last_refusal) if self._last_refusal else None]
        causes += [self._exit.error, self._exit.output.strip()[-400:]] if self._exit else []
        if self._requests and not any(causes):
            return (
                f"the episode ended with {self._episode.stop and self._episode.stop.reason} before the model answered"
            )
        cause = "; ".join(filter(None, causes)) or "it never called the model at the episode's base URL"
        return cause + self._hint
