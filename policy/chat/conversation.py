"""One episode as tokens. Sampled ids are kept as they are, and every prompt is what a server would render."""

import copy
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from pydantic_core import to_json

from tracelake.core.sequences import Edited, shared_length
from tracelake.policy.chat import tool_calls
from tracelake.policy.chat.format import ChatFormat, ChatMessage, UnfitTurn
from tracelake.policy.chat.rendering import WHOLE_MESSAGES, Rendering
from tracelake.stream.episode_events import ActionProposed, EpisodeStarted, Message, ToolSpec

_PROBE_TURNS = 48


class Prompted(NamedTuple):
    new_segment: bool
    ids: list[int]
    """Those that are new."""
    kept: int = 0
    """Of a new segment: how many ids of the last context come before `ids`."""


class Conversation:
    def __init__(self, chat: ChatFormat, started: EpisodeStarted, whole_up_to: int = WHOLE_MESSAGES) -> None:
        self._chat, self._tools, as_served = chat, started.tools, started.agent is not None
        # A server numbers the results of an outside agent's own tools, so training must too.
        schemas = tool_calls.schemas(started.tools)
        self._rendering = Rendering(chat, schemas, number_steps=as_served, whole_up_to=whole_up_to)
        self._rendering.messages += _as_chat(started.messages)
        self._started, self._tools_key = started, (to_json(started.tools), as_served)
        # An outside agent may go on from any turn, so each is kept, but only as its change to the one before.
        self._text, self._context = Edited(""), Edited[list[int]]([])

    @property
    def context(self) -> list[int]:
        """The current segment. In a verbatim history it spells `_text`."""
        return self._context.whole

    def branch(self) -> Self:
        """One that can go on without changing this one."""
        other = copy.copy(self)
        other._rendering = self._rendering.branch()
        return other

    def compacted(self, opening: Sequence[Message], turns: int, note: str) -> Self:
        """One that holds only the last turns. Its next prompt starts a new segment."""
        other = type(self)(self._chat, self._started)
        other._rendering.messages = tool_calls.compacted(self._rendering.messages, opening, turns, note)
        return other

    def prompt(self, replies: Sequence[Message]) -> Prompted:
        """Ask for the next turn.

        If the template renders turn 1 as "A B" and turn 2 as "A B C", the new ids are those of "C". If it renders
        turn 2 as "A b C", as templates that drop old reasoning do, a new segment keeps "A" and goes on with "b C".
        """
        self._rendering.messages += _as_chat(replies)
        text, new_segment, ids = self._long_step() if self._rendering.is_long else self._short_step()
        before, self._text = self.context, self._text.changed_to(text)
        kept = shared_length(before, ids) if new_segment else len(before)
        if new_segment:
            new_segment, ids = self._chat.verbatim or not 0 < kept == len(before), ids[kept:]
        self._context = self._context.then(kept, ids)
        return Prompted(new_segment, ids, kept if new_segment else 0)

    def _short_step(self) -> tuple[str, bool, list[int]]:
        key = (self._text.whole, repr(self._rendering.messages), self._tools_key)
        if step := self._chat.prompts.get(key):
            self._rendering.prompt(known=step[0])
        else:
            self._chat.prompts.add(key, step := self._step())
        return step

    def _long_step(self) -> tuple[str, bool, list[int]]:
        if self._chat.has_windows is None:
            self._chat.has_windows = renders_in_windows(self._chat)
        return self._step()

    def _step(self) -> tuple[str, bool, list[int]]:
        """The prompt, whether the ids are those of all of it, and the ids."""
        text, before = self._rendering.prompt(), self._text.whole
        if self._chat.verbatim and self.context and text.startswith(before):
            return text, False, self._chat.encode(text[len(before) :])
        return text, True, self._rendering.encode(text)

    def add_sampled(self, ids: Sequence[int]) -> ActionProposed:
        reply, stop = self._decoded(ids)
        action = self._chat.read(reply, stop, self._text.whole, self._tools)
        verbatim = {"role": "assistant", "content": reply}
        self._advance(verbatim if self._chat.verbatim else tool_calls.as_message(action), ids)
        return action

    def add_written(self, action: ActionProposed) -> list[int]:
        """Add a demonstrated turn, and return the ids that the model would have had to sample."""
        pieces = [action.text, action.reasoning or "", *(call.arguments for call in action.calls)]
        if any(stop and stop in piece for stop in self._chat.stops for piece in pieces):
            raise UnfitTurn("a turn holds a token that would end it")
        message = self._chat.written(action)
        ids = self._spelled(message)
        if self._chat.verbatim:
            self._advance(message, ids)
        elif not tool_calls.same_calls(read := self.add_sampled(ids).calls, action.calls):
            raise UnfitTurn(f"the calls {action.calls} are read back as {read}")
        return ids

    def _spelled(self, message: ChatMessage) -> list[int]:
        """The reply, up to and with its stop token."""
        chat, render, start = self._chat, self._rendering.window, self._rendering.last_like(message)
        prompt = render(start, prompt=True) if start else self._text.whole
        text = render(start, message, prompt=False)
        # A prompt may close the reasoning before the model has had any.
        if not text.startswith(prompt) and prompt.rstrip().endswith(("</think>", "<channel|>")):
            text = render(start, message | {"reasoning_content": ""}, prompt=False)
        reply = text[self._parting(text, prompt, start) :]
        if not chat.verbatim and prompt.rstrip().endswith("<think>") and "</think>" not in reply:
            reply = f"{message.get('reasoning_content', '')}\n</think>\n\n{reply}"
        if chat.dialect.stops and not any(stop in reply for stop in chat.stops):
            reply = reply.rstrip() + chat.dialect.stops[0 if "tool_calls" in message else -1]
        ids = chat.encode(reply) if chat.verbatim else self._encoded_in_place(reply)
        if (end := next((index for index, token in enumerate(ids) if token in chat.stop_ids), None)) is None:
            raise UnfitTurn("the chat template ends a turn with none of the model's stop tokens")
        return ids[: end + 1]

    def _parting(self, text: str, prompt: str, start: int) -> int:
        """Where a finished turn leaves its prompt, which may end in a tag such as <think> that the turn lacks."""
        if text.startswith(prompt):
            return len(prompt)
        shared = shared_length(text, prompt)
        history = shared_length(prompt, self._rendering.window(start, prompt=False))
        if shared < history:
            # The template has rewritten an earlier turn, so the reply is found by its header.
            if not (header := prompt[history:]) or header not in text:
                raise UnfitTurn("the chat template changes the prompt once the reply is added")
            return text.rindex(header) + len(header)
        tag = text.rfind("<", 0, shared)
        return tag if tag >= 0 and ">" not in text[tag:shared] else shared

    def _encoded_in_place(self, reply: str) -> list[int]:
        """Some tokenizers put a space before any text that they are given alone."""
        ids = self._rendering.encode(self._text.whole + reply)
        return ids[len(self.context) :] if ids[: len(self.context)] == self.context else self._chat.encode(reply)

    def _decoded(self, ids: Sequence[int]) -> tuple[str, str]:
        """The reply and its stop token."""
        if ids[-1] in self._chat.stop_ids:
            return self._chat.decode(ids[:-1]), self._chat.decode(ids[-1:])
        return self._chat.decode(ids), ""

    def _advance(self, message: ChatMessage, ids: Sequence[int]) -> None:
        self._rendering.messages.append(message)
        self._context, self._text = self._context.plus(list(ids)), self._text.plus(self._chat.decode(ids))


def renders_in_windows(chat: ChatFormat) -> bool:
    """Whether windows give the prompts and replies that whole renderings do, over steps of all kinds in any order."""
    tool = ToolSpec(name="look", description="Look.", parameters={"type": "object", "properties": {}})
    opening = Message(role="system", content="Mind the scope."), Message(role="user", content="Go on.")
    started, rng = EpisodeStarted(source="model", messages=opening, tools=(tool,)), random.Random(0)
    trial = copy.copy(chat)
    trial.has_windows = True
    both, replies = [Conversation(trial, started, most) for most in (0, 4 * _PROBE_TURNS)], list[Message]()
    try:
        for turn in range(_PROBE_TURNS):
            calls = (tool_calls.named_call("look", {}),) * rng.choice([0, 1, 1, 1 if chat.dialect.one_call else 2])
            reasoning = rng.choice([None, f"Thought {turn}.", f"Thought {turn}."])
            action = ActionProposed(text="" if calls else f"Said {turn}.", reasoning=reasoning, calls=calls)
            windowed, whole = ((each.prompt(replies), each.add_written(action)) for each in both)
            if windowed != whole:
                return False
            replies = [Message(role="tool", content=f"Result {turn}.")] * len(calls)
            replies = replies or [Message(role="user", content=rng.choice(["Go on.", "And now?"]))]
    except UnfitTurn:
        return False
    return True


def turns_for(
    chat: ChatFormat, action: ActionProposed, replies: Sequence[Message]
) -> Iterator[tuple[ActionProposed, Sequence[Message]]]:
    """Where a turn holds only one call, several become a turn each, with its own result."""
    if not chat.dialect.one_call or len(action.calls) < 2:
        yield action, replies
        return
    if [each.role for each in replies[: len(action.calls)]] != ["tool"] * len(action.calls):
        raise UnfitTurn("a turn has several calls, and not a result for each")
    for index, call in enumerate(action.calls):
        turn = ActionProposed(calls=(call,)) if index else action.model_copy(update={"calls": (call,)})
        yield turn, replies[index:] if index == len(action.calls) - 1 else replies[index : index + 1]


def _as_chat(messages: Sequence[Message]) -> list[ChatMessage]:
    return [*map(tool_calls.chat_message, messages)]
