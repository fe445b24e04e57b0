"""An episode's rows in `turns`, `steps` and `other_messages`. `messages` is a view, so no text is held twice."""

import json
from collections.abc import Iterable

from tracelake.lakehouse.materializer.list_prices import list_cost
from tracelake.lakehouse.query import Row
from tracelake.stream.episode_events import ToolCall
from tracelake.stream.episode_record import EpisodeRecord, Step, Turn


class ConversationRows:
    def __init__(self, record: EpisodeRecord) -> None:
        self._record, self._position = record, 0
        self._unanswered: dict[int | None, Row] = {}
        self.turns: list[Row] = []
        self.steps: list[Row] = []
        self.other_messages: list[Row] = []
        for message in record.started.messages:
            self._add_message(message.role, message.content)
        turns = [*record.turns_with_steps()]
        self._step_numbers = {step.number for _, steps in turns for step in steps}
        for number, (turn, steps) in enumerate(turns, 1):
            self._add_turn(number, turn, steps)

    def _add_turn(self, number: int, turn: Turn, steps: list[Step]) -> None:
        action, record = turn.action, self._record
        for given in record.prompted(turn):
            self._add_message("reasoning", given.reasoning, number, action.agent)
            self._add_message(given.role, given.content, number, action.agent)
            self._add_calls(given.calls, number, action.agent)
        self.turns.append(_turn_row(record, number, turn) | {"first_message": self._position + 1})
        self._position += bool(action.reasoning) + bool(action.text)
        self._add_calls(record.own_calls(turn), number, action.agent)
        for place, step in enumerate(steps):
            self._position += 1
            self.steps.append(row := _step_row(record, turn, place, step))
            row["call_message"], self._unanswered[step.number] = self._position, row
        # Those that a crash kept from the gate.
        self._add_calls(action.calls[len(steps) :], number, action.agent)
        for place, told in enumerate(turn.observations):
            if told.step not in self._step_numbers:
                self._add_message(told.role or ("user" if told.step is None else "tool"), told.text, number, told.agent)
            elif answered := self._unanswered.pop(told.step, None):
                answered["result_message"] = self._position = self._position + 1
                if answered["decision"]:
                    answered["seconds"] = (turn.observed_at[place] - answered["started_at"]).total_seconds()
        if turn.compaction:
            self._add_message("compaction", turn.compaction.note, number)

    def _add_calls(self, calls: Iterable[ToolCall], turn: int, agent: str | None) -> None:
        for call in calls:
            self._add_message("call", f"{call.tool} {call.arguments}", turn, agent)

    def _add_message(self, role: str, text: str | None, turn: int = 0, agent: str | None = None) -> None:
        if text:
            self._position += 1
            place = {"episode_id": self._record.id, "position": self._position, "turn": turn}
            self.other_messages.append(place | {"role": role, "agent": agent, "text": text})


def _turn_row(record: EpisodeRecord, number: int, turn: Turn) -> Row:
    action, model = turn.action, turn.action.model or record.started.model
    row = {"episode_id": record.id, "turn": number, **vars(action), "model": model}
    if turn.span and not record.is_foreign and not action.started_at:
        row |= {"started_at": turn.span[0], "seconds": (turn.span[1] - turn.span[0]).total_seconds()}
    if action.cost is not None:
        row["cost_basis"] = "source"
    elif (cost := list_cost(model, action, action.started_at or record.started.time or record.first.time)) is not None:
        row |= {"cost": cost, "cost_basis": "list"}
    if request := action.request:
        own = [each.model_dump(include={"tool", "arguments"}) for each in record.own_calls(turn)]
        texts = {"own_calls": own, "ignored_settings": request.ignored}
        row |= {"parent": request.parent, "prefix": turn.prefix}
        row |= {name: json.dumps(value, ensure_ascii=False) for name, value in texts.items() if value}
    return row


def _step_row(record: EpisodeRecord, turn: Turn, place: int, step: Step) -> Row:
    result = step.results[0] if step.results else None
    return {
        "episode_id": record.id,
        "turn": step.turn,
        "step": step.number,
        "tool": step.call.tool,
        "arguments": step.call.arguments,
        "decision": step.ruling and step.ruling.decision,
        "reason": step.ruling and step.ruling.reason,
        "observation": step.observation,
        "is_error": step.is_error,
        "started_at": turn.decided_at[place] if step.ruling else result and result.started_at,
        "seconds": result and result.seconds,
    } | turn.call_times.get(step.number, {})
