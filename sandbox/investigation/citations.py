"""Whether cited records were really shown, and whether they lead from the alert to its cause."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from tracelake.sandbox.environment import Step
from tracelake.sandbox.investigation.graph import Event, Record, reachable


def mentions(text: str, name: str) -> bool:
    """As a whole word or number, so that 10.0.0.1 is not in 10.0.0.12, and nor is 12."""
    if name not in text:
        return False
    pattern = rf"(?<!\d\.){name}(?!\.\d)" if name.isdigit() else re.escape(name)
    return bool(re.search(rf"(?<![^\W_]){pattern}(?![^\W_])", text))


def written_in(step: Step) -> str:
    """All the text of a call's arguments."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from texts(each)
        else:
            yield str(value)

    return "\n".join(texts(step.arguments.model_dump(mode="json"))) if step.arguments else ""


class Sightings:
    """What the steps of one episode showed of the evidence."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = [(step, written_in(step)) for step in steps if step.decision == "allow"]

    def steps_showing(self, record: Record) -> list[int]:
        """They hold its id and marks, and one of those at least came from the evidence and not from the agent."""
        parts = (record.id, *record.marks)
        return [
            step.number
            for step, written in self._steps
            if all(mentions(step.shown, part) for part in parts)
            and any(not mentions(written, part) and self._was_read_first(part) for part in parts)
            and self._has_opened(record, step.number)
        ]

    def _has_opened(self, record: Record, number: int) -> bool:
        calls = (written for step, written in self._steps if step.number <= number)
        return not record.opened_by or any(word in each for each in calls for word in record.opened_by)

    def _was_read_first(self, part: str) -> bool:
        for step, written in self._steps:
            if mentions(written, part):
                return False
            if mentions(step.shown, part):
                return True
        return False


def path_to_cause(lead: Event, cited: Collection[Event]) -> list[Event] | None:
    """From the lead through cited events to a root cause, or None. A lead that has no cause must be cited itself."""

    @cache
    def onward(event: Event) -> list[Event] | None:
        if not event.causes:
            return [event] if event in cited else None
        paths = (onward(cause) for cause in event.causes if cause in cited)
        return next(([event, *path] for path in paths if path), None)

    # Causes first, so that a long chain needs no deep recursion.
    for event in reversed(reachable([lead])):
        onward(event)
    return onward(lead)
