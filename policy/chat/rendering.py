"""Rendering and encoding a long conversation from its last turns, so that a turn costs the same however late it comes.

A chat template is a program over all messages, and may rewrite earlier turns. But whatever one kind of step makes it
rewrite, the last step of that kind has rewritten already. So the opening and the turns since that step are rendered
with and without the new messages, and the difference is put at the end of the last prompt. `renders_in_windows` tries
this on each template first, and each conversation is compared with a whole rendering whenever its length has doubled.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

from tracelake.core.sequences import Edited, shared_length
from tracelake.policy.chat.format import ChatFormat, ChatMessage, UnfitTurn

WHOLE_MESSAGES = 32
"""Up to so many, one whole rendering is as quick as two windows."""


class Rendering:
    def __init__(self, chat: ChatFormat, tools: list[Any], *, number_steps: bool, whole_up_to: int) -> None:
        self._chat, self._tools, self._number_steps, self._whole_up_to = chat, tools, number_steps, whole_up_to
        self.messages: list[ChatMessage] = []
        self._prompt, self._prompted = Edited(""), 0
        """The last prompt, and how many messages it holds."""
        self._opening = self._compared = 0
        self._steps: dict[object, int] = {}
        """By kind, the message with which the last such step begins."""
        self._encoded = Edited(""), Edited[list[int]]([])

    def branch(self) -> Self:
        other = copy.copy(self)
        other.messages, other._steps = list(self.messages), dict(self._steps)
        return other

    @property
    def is_long(self) -> bool:
        return len(self.messages) > self._whole_up_to

    def prompt(self, known: str | None = None) -> str:
        """What asks for the turn after `messages`. `known` is that text, if the caller has it."""
        new, text = self.messages[self._prompted :], known
        if not self._prompted:
            roles = [each["role"] for each in new]
            self._opening = roles.index("assistant") if "assistant" in roles else len(new)
        elif text is None and (start := self._steps.get(_kind(new))) and self._has_windows:
            text = self._spliced(start)
        if text is None or (self.is_long and len(self.messages) >= 2 * self._compared):
            whole, self._compared = self.window(0, prompt=True), len(self.messages)
            if text not in (None, whole):
                self._chat.has_windows = False
                raise UnfitTurn("the chat template rewrote a distant turn, so prompts are rendered whole from now on")
            text = whole
        self._steps[_kind(new)] = self._prompted
        self._prompt, self._prompted = self._prompt.changed_to(text), len(self.messages)
        return text

    def last_like(self, reply: ChatMessage) -> int:
        """Where a window begins that is enough to spell this reply."""
        for place in range(len(self.messages) - 1, self._opening, -1) if self._has_windows else ():
            if (each := self.messages[place])["role"] == "assistant" and each.keys() == reply.keys():
                return place
        return 0

    def window(self, start: int, *more: ChatMessage, end: int | None = None, prompt: bool) -> str:
        """The opening, the messages from `start`, and `more`."""
        opening, left_out = self.messages[: min(start, self._opening)], self.messages[self._opening : start]
        return self._chat.render(
            [*opening, *self.messages[start:end], *more],
            self._tools,
            prompt=prompt,
            number_steps=self._number_steps,
            steps_left_out=[each["role"] for each in left_out].count("tool"),
        )

    def encode(self, text: str) -> list[int]:
        """As the tokenizer would encode all of it, but from the last control token before what has changed."""
        old_text, old_ids = self._encoded
        start, kept = self._anchor(old_text.whole, old_ids.whole, text) if self.is_long else (0, 0)
        self._encoded = old_text.changed_to(text), old_ids.then(kept, self._chat.encode(text[start:]))
        return self._encoded[1].whole

    @property
    def _has_windows(self) -> bool:
        return self.is_long and self._chat.has_windows is not False

    def _spliced(self, start: int) -> str | None:
        try:
            before, after = self.window(start, end=self._prompted, prompt=True), self.window(start, prompt=True)
        except UnfitTurn:
            return None
        last, same = self._prompt.whole, shared_length(before, after)
        return last.removesuffix(before[same:]) + after[same:] if last.endswith(before[same:]) else None

    def _anchor(self, text: str, ids: list[int], changed: str) -> tuple[int, int]:
        """A place in the text and in its ids. Tokenizers split at control tokens first, so no token spans one."""
        same, start = shared_length(text, changed), len(text)
        for index in range(len(ids) - 1, 0, -1):
            if marker := self._chat.control_tokens.get(ids[index]):
                if (start := text.rfind(marker, 0, start)) < 0:
                    break
                # A longer control token may begin with this one.
                if start + self._chat.longest_control_token <= same:
                    return (start, index) if self._chat.encode(text[start:]) == ids[index:] else (0, 0)
        return 0, 0


def _kind(step: Sequence[ChatMessage]) -> object:
    """What templates tell steps apart by. Some take a user's message in tags for a tool's result."""
    return frozenset(
        (each["role"], each["content"].startswith("<"), *(key for key, value in each.items() if value)) for each in step
    )
