"""Labels and scores of one's own. They are recorded beside the verifier's result, and never change it."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import Field, StrictBool, ValidationError, ValidatorFunctionWrapHandler, field_validator

from tracelake.core.errors import BadInput, NotFound
from tracelake.core.types import Label, Settings, Text
from tracelake.lakehouse.query import Snapshot
from tracelake.stream.control_events import AnnotationGiven, EpisodeRef
from tracelake.stream.home import Home

MAX_COMMENT_CHARS = 10_000
Value = bool | float | str
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_UNCLEAR_NUMBER = re.compile(r"[-+\u2212(]?[\d.,'\s]*\d[\d.,'\s]*[%)]?")
_VERSION = re.compile(r"\d+(\.\d+){2,}")
_MAX_LABEL_CHARS, _COMMITTED_AT_ONCE = 1000, 1000


class Annotation(Settings):
    name: Label
    value: StrictBool | float | Text | None
    """None takes the author's earlier one back."""
    author: Label
    comment: Annotated[Text, Field(max_length=MAX_COMMENT_CHARS)] | None = None

    @field_validator("name", "author", mode="before")
    @classmethod
    def _stripped(cls, given: object) -> object:
        return given.strip() if isinstance(given, str) else given

    @field_validator("value", mode="wrap")
    @classmethod
    def _readable(cls, given: object, validate: ValidatorFunctionWrapHandler) -> Value | None:
        try:
            value: Value | None = validate(given)
        except ValidationError:
            # Pydantic would give one fault for each type of the union.
            raise ValueError("give a finite number, true, false or a label") from None
        number_and_text(value)
        return value

    def of(self, episode: EpisodeRef) -> AnnotationGiven:
        value, text = number_and_text(self.value)
        return AnnotationGiven(
            episode=episode, value=value, text=text, **self.model_dump(include={"name", "author", "comment"})
        )


def number_and_text(value: Value | None) -> tuple[float | None, str | None]:
    """A number has no text, a label has no number, and true, false, yes and no have both."""
    if value is None:
        return None, None
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()], text.lower()
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return float(text), None
    if _NUMBER.fullmatch(text) or (_UNCLEAR_NUMBER.fullmatch(text) and not _VERSION.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a plain number; write it like 1234.5")
    if not 0 < len(text) <= _MAX_LABEL_CHARS:
        raise ValueError(f"give a number, true, false or a label of up to {_MAX_LABEL_CHARS:,} characters")
    return None, text


def episode_refs(snapshot: Snapshot, starts: Sequence[str]) -> dict[str, EpisodeRef]:
    """By what was given: an ended episode's id, or a start that only it has."""
    snapshot.list_as("starts", starts)
    columns = "SELECT episode_id, hash, purged FROM stored_episodes"
    exact = {row[0]: [row] for row in snapshot.tuples(f"{columns} WHERE episode_id IN (FROM starts)")}
    refs = {}
    for start in dict.fromkeys(starts):
        found = exact.get(start) or snapshot.tuples(f"{columns} WHERE starts_with(episode_id, ?) LIMIT 2", start)
        if len(found) != 1 or not start:
            how_many = "several episodes have" if found[1:] else "no ended episode has"
            raise NotFound(f"{how_many} an id that starts with {start!r}")
        [(episode_id, identity, purged)] = found
        if purged:
            raise BadInput(f"{episode_id} was purged, and takes no annotation")
        refs[start] = EpisodeRef(episode_id=episode_id, hash=identity)
    return refs


def annotate(home: Home, snapshot: Snapshot, annotation: Annotation, starts: Sequence[str], where: str | None) -> int:
    """Returns the number of episodes. A condition passes over those that were purged."""
    if not starts and where is None:
        raise BadInput("name episodes, or give --where; --where true takes all")
    refs = {each.episode_id: each for each in episode_refs(snapshot, starts).values()}
    if where is not None:
        purged = snapshot.episodes_where("purged", None)
        refs = episode_refs(snapshot, sorted({*snapshot.episodes_where(where, refs or None)}.difference(purged)))
    record(home, map(annotation.of, refs.values()))
    return len(refs)


def record(home: Home, annotations: Iterable[AnnotationGiven]) -> None:
    """Each has a stream of its own, so that a purge can erase it alone."""
    home.require_role("controller", AnnotationGiven.type)
    journal = home.journal()
    for count, each in enumerate(annotations, 1):
        texts = ("name", "text", "author", "comment", "question")
        masked = {name: home.masker.mask(text) for name in texts if (text := getattr(each, name))}
        journal.new_stream("ctl", None).add(each.model_copy(update=masked))
        if count % _COMMITTED_AT_ONCE == 0:
            journal.commit()
    journal.commit()
