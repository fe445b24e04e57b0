"""A recorded episode as tokens, cut at the same places as a rollout cuts it, so that SFT sees what sampling will."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracelake.policy.chat.conversation import Conversation, turns_for
from tracelake.policy.chat.format import ChatFormat, UnfitTurn
from tracelake.stream.episode_events import ActionProposed, Message, ToolSpec
from tracelake.stream.episode_record import Branches, EpisodeRecord, Segment


class _Exchange(NamedTuple):
    number: int
    parent: int | None
    """The exchange whose conversation it continues."""
    messages: Sequence[Message]
    action: ActionProposed
    tools: Sequence[ToolSpec] | None = None
    compaction: tuple[int, str] | None = None
    """How many of the exchanges before it stay, and the note."""


def tokenize_demonstration(chat: ChatFormat, record: EpisodeRecord) -> list[Segment]:
    conversations, branches, started = dict[int, Conversation](), Branches(), record.started
    for each in _requests(chat, record) if started.agent else _turns(chat, record):
        if each.parent:
            conversation = conversations[each.parent].branch()
        else:
            tools = started.tools if each.tools is None else each.tools
            conversation = Conversation(chat, started.model_copy(update={"messages": (), "tools": tools}))
        if each.compaction:
            conversation = conversation.compacted(started.messages, *each.compaction)
        new_segment, prompt_ids, kept = conversation.prompt(each.messages)
        ids, conversations[each.number] = conversation.add_written(each.action), conversation
        parts = (prompt_ids, ids) if each.action.imitate else ([*prompt_ids, *ids], [])
        branches.add(each.number, each.parent, *parts, kept=kept if new_segment else None)
    return [each for each in branches.segments if any(each.action_mask)]


def _turns(chat: ChatFormat, record: EpisodeRecord) -> Iterator[_Exchange]:
    """Those of one conversation."""
    number, messages, compaction = 0, list(record.started.messages), None
    exchanges_before: list[int] = []
    for turn in record.turns:
        exchanges_before.append(number)
        for action, replies in turns_for(chat, turn.action, record.replies(turn)):
            part = action.model_copy(update={"imitate": turn.action.imitate})
            yield _Exchange(number + 1, number or None, messages, part, compaction=compaction)
            number, messages, compaction = number + 1, list(replies), None
        if left := turn.compaction:
            compaction = number - exchanges_before[left.first_turn - 1], left.note


def _requests(chat: ChatFormat, record: EpisodeRecord) -> Iterator[_Exchange]:
    """Those of an outside agent."""
    for number, turn in enumerate(record.turns, 1):
        if request := turn.action.request:
            if chat.dialect.one_call and len(request.calls) > 1:
                raise UnfitTurn("a turn has several calls")
            action = turn.action.model_copy(update={"calls": request.calls})
            yield _Exchange(number, request.parent, request.messages, action, request.tools)
