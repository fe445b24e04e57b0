"""One episode as tokens. Sampled ids are kept as they are, and every prompt is what a server would render."""

import copy
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

from pydantic_core import to_json

from tracelake.policy.chat import tool_calls
from tracelake.policy.chat.format import ChatFormat, ChatMessage, UnfitTurn
from tracelake.stream.episode_events import ActionProposed, EpisodeStarted, Message
from tracelake.stream.episode_record import Branches, EpisodeRecord, Segment


class Conversation:
    def __init__(self, chat: ChatFormat, started: EpisodeStarted) -> None:
        self._chat = chat
        self._tools, as_served = started.tools, started.agent is not None
        # A server numbers the results of an outside agent's own tools, so training must too.
        self._render = partial(chat.render, tools=tool_calls.schemas(started.tools), number_steps=as_served)
        self._tools_key = to_json(started.tools), as_served
        self._messages = _as_chat(started.messages)
        self._text = ""
        self.context: list[int] = []
        """The current segment. In a verbatim history it spells `_text`."""

    def branch(self) -> Self:
        """One that can go on without changing this one."""
        other = copy.copy(self)
        other._messages = list(self._messages)
        return other

    def prompt(self, replies: Sequence[Message]) -> tuple[bool, list[int]]:
        """Ask for the next turn. Returns whether a new segment starts, and the ids that are new.

        If the template renders turn 1 as "A B" and turn 2 as "A B C", the new ids are those of "C". If it
        renders turn 2 as "A b C", as templates that drop old reasoning do, all of that is a new segment.
        """
        self._messages += _as_chat(replies)
        key = (self._text, repr(self._messages), self._tools_key)
        if (step := self._chat.prompts.get(key)) is None:
            text = self._render(self._messages, prompt=True)
            whole = not (self._chat.verbatim and self.context and text.startswith(self._text))
            step = text, whole, self._chat.encode(text if whole else text[len(self._text) :])
            self._chat.prompts.add(key, step)
        self._text, new_segment, ids = step
        if new_segment and not self._chat.verbatim and self.context and ids[: len(self.context)] == self.context:
            new_segment, ids = False, ids[len(self.context) :]
        self.context = ([] if new_segment else self.context) + ids
        return new_segment, ids

    def add_sampled(self, ids: Sequence[int]) -> ActionProposed:
        reply, stop = self._decoded(ids)
        action = self._chat.read(reply, stop, self._text, self._tools)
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
        chat = self._chat
        text = self._render([*self._messages, message], prompt=False)
        # A prompt may close the reasoning before the model has had any.
        if not text.startswith(self._text) and self._text.rstrip().endswith(("</think>", "<channel|>")):
            text = self._render([*self._messages, message | {"reasoning_content": ""}], prompt=False)
        reply = text[self._parting(text) :]
        if not chat.verbatim and self._text.rstrip().endswith("<think>") and "</think>" not in reply:
            reply = f"{message.get('reasoning_content', '')}\n</think>\n\n{reply}"
        if chat.dialect.stops and not any(stop in reply for stop in chat.stops):
            reply = reply.rstrip() + chat.dialect.stops[0 if "tool_calls" in message else -1]
        ids = chat.encode(reply) if chat.verbatim else self._encoded_in_place(reply)
        if (end := next((index for index, token in enumerate(ids) if token in chat.stop_ids), None)) is None:
            raise UnfitTurn("the chat template ends a turn with none of the model's stop tokens")
        return ids[: end + 1]

    def _parting(self, text: str) -> int:
        """Where a finished turn leaves its prompt, which may end in a tag such as <think> that the turn lacks."""
        if text.startswith(self._text):
            return len(self._text)
        shared = _shared(text, self._text)
        history = _shared(self._text, self._render(self._messages, prompt=False))
        if shared < history:
            # The template has rewritten an earlier turn, so the reply is found by its header.
            if not (header := self._text[history:]) or header not in text:
                raise UnfitTurn("the chat template changes the prompt once the reply is added")
            return text.rindex(header) + len(header)
        tag = text.rfind("<", 0, shared)
        return tag if tag >= 0 and ">" not in text[tag:shared] else shared

    def _encoded_in_place(self, reply: str) -> list[int]:
        """Some tokenizers put a space before any text that they are given alone."""
        ids = self._chat.encode(self._text + reply)
        return ids[len(self.context) :] if ids[: len(self.context)] == self.context else self._chat.encode(reply)

    def _decoded(self, ids: Sequence[int]) -> tuple[str, str]:
        """The reply and its stop token."""
        if ids[-1] in self._chat.stop_ids:
            return self._chat.decode(ids[:-1]), self._chat.decode(ids[-1:])
        return self._chat.decode(ids), ""

    def _advance(self, message: ChatMessage, ids: Sequence[int]) -> None:
        self._messages.append(message)
        self.context = [*self.context, *ids]
        self._text += self._chat.decode(ids)


def tokenize_demonstration(chat: ChatFormat, record: EpisodeRecord) -> list[Segment]:
    """Cut the text into tokens at the same places as a rollout does, so that SFT sees what sampling will."""
    if record.started.agent:
        return _tokenize_branches(chat, record)
    conversation, branches, number = Conversation(chat, record.started), Branches(), 0
    replies: Sequence[Message] = []
    for turn in record.turns:
        for action, answers in turns_for(chat, turn.action, record.replies(turn)):
            new_segment, prompt_ids = conversation.prompt(replies)
            ids = conversation.add_written(action)
            parts = (prompt_ids, ids) if turn.action.imitate else ([*prompt_ids, *ids], [])
            branches.add(number + 1, None if new_segment else number, *parts)
            replies, number = answers, number + 1
    return [each for each in branches.segments if any(each.action_mask)]


def _tokenize_branches(chat: ChatFormat, record: EpisodeRecord) -> list[Segment]:
    conversations, branches = dict[int, Conversation](), Branches()
    for number, turn in enumerate(record.turns, 1):
        if not (request := turn.action.request):
            continue
        if chat.dialect.one_call and len(request.calls) > 1:
            raise UnfitTurn("a turn has several calls")
        if request.parent:
            conversations[number] = conversations[request.parent].branch()
        else:
            tools = record.started.tools if request.tools is None else request.tools
            conversations[number] = Conversation(
                chat, record.started.model_copy(update={"messages": (), "tools": tools})
            )
        new_segment, prompt_ids = conversations[number].prompt(request.messages)
        ids = conversations[number].add_written(turn.action.model_copy(update={"calls": request.calls}))
        branches.add(number, None if new_segment else request.parent, prompt_ids, ids)
    return branches.segments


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


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
