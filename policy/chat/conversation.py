"""One episode as tokens. Sampled ids are kept as they are; only the text between turns is tokenized."""

import os
from collections.abc import Sequence

from pydantic_core import to_json

from tracelake.policy.chat.format import ChatFormat
from tracelake.stream.episode_events import ActionProposed, EpisodeStarted, Message
from tracelake.stream.recording import Recording, Segment


class Conversation:
    def __init__(self, chat: ChatFormat, started: EpisodeStarted) -> None:
        self._chat = chat
        self._tools = started.tools
        self._tools_key = to_json(started.tools)
        self._messages = chat.opening(started.messages, started.tools)
        self._text = ""
        self.context: list[int] = []
        """The current segment, which spells `_text`."""

    def prompt(self, replies: Sequence[Message]) -> tuple[bool, list[int]]:
        """Ask for the next turn. Returns whether a new segment starts, and the ids that are new.

        If the template renders turn 1 as "A B" and turn 2 as "A B C", the new ids are those of "C". If it
        renders turn 2 as "A b C", as templates that drop old reasoning do, all of that is a new segment.
        """
        self._messages += self._chat.replies(replies)
        key = (self._text, repr(self._messages), self._tools_key)
        if (step := self._chat.prompts.get(key)) is None:
            text = self._chat.render(self._messages, self._tools, prompt=True)
            new_segment = not (self.context and text.startswith(self._text))
            step = text, new_segment, self._chat.encode(text if new_segment else text[len(self._text) :])
            self._chat.prompts.add(key, step)
        text, new_segment, ids = step
        self.context = ([] if new_segment else self.context) + ids
        self._text = text
        return new_segment, ids

    def add_sampled(self, ids: Sequence[int]) -> ActionProposed:
        stopped = ids[-1] in self._chat.stop_ids
        action, message = self._chat.read(self._chat.decode(ids[:-1] if stopped else ids), self._text)
        self._messages.append(message)
        self._advance(ids)
        return action

    def add_written(self, action: ActionProposed) -> list[int]:
        """Add a demonstrated turn, and return the ids that the model would have had to sample."""
        self._messages.append(self._chat.written(action))
        text = self._chat.render(self._messages, self._tools, prompt=False)
        ids = self._chat.encode(text[len(os.path.commonprefix([text, self._text])) :])  # noqa: RUF071
        stops = [index for index, token in enumerate(ids) if token in self._chat.stop_ids]
        ids = ids[: stops[-1] + 1] if stops else ids
        self._advance(ids)
        return ids

    def _advance(self, ids: Sequence[int]) -> None:
        self.context = [*self.context, *ids]
        self._text += self._chat.decode(ids)


def tokenize_demonstration(chat: ChatFormat, recording: Recording) -> list[Segment]:
    """Cut the text into tokens at the same places as a rollout does, so that SFT sees what sampling will."""
    conversation = Conversation(chat, recording.started)
    segments: list[Segment] = []
    replies: list[Message] = []
    for turn in recording.turns:
        new_segment, prompt_ids = conversation.prompt(replies)
        if new_segment:
            segments.append(Segment())
        segments[-1].extend(prompt_ids, conversation.add_written(turn.action))
        replies = recording.replies(turn)
    return segments
