"""A user's own question to a judge, over many episodes. The answers are annotations, marked as model-labelled."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import Field, field_validator

from tracelake.core.types import Label, Settings, Text, fingerprint
from tracelake.evaluation import annotations
from tracelake.evaluation.annotations import MAX_COMMENT_CHARS, number_and_text
from tracelake.evaluation.judge import ROLE, Judge, answers, transcript_text
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.stream.control_events import AnnotationGiven
from tracelake.stream.episode_record import EpisodeRecord

_FORM = """Reply with one JSON object and nothing else:
{{"reason": "a few sentences", "steps": [the numbers of the steps that show it], "answer": {answer}}}"""
_KINDS = {"boolean": "true or false", "number": "a number"}
_UNREADABLE = "the answer was not of the type that was asked for; a reasoning model may need more --tokens"


class OwnQuestion(Settings):
    question: Annotated[Text, Field(pattern=r"\S", max_length=MAX_COMMENT_CHARS)]
    name: Label
    answer: Label
    """`boolean`, `number`, or labels between commas."""
    max_chars: int = Field(ge=1000)

    @field_validator("answer")
    @classmethod
    def _known(cls, answer: str) -> str:
        if answer not in _KINDS and len({number_and_text(each.lower()) for each in answer.split(",")}) < 2:
            raise ValueError("give boolean, number, or at least two labels between commas")
        return answer

    @property
    def labels(self) -> list[str]:
        return [each.strip() for each in self.answer.split(",")]

    @property
    def prompt(self) -> str:
        wanted = _KINDS.get(self.answer) or f"one of {json.dumps(self.labels, ensure_ascii=False)}"
        return f"{self.question}\n\n{_FORM.format(answer=wanted)}"

    def typed(self, answer: object) -> tuple[float | None, str | None] | None:
        """As an annotation's number and text, or None if it is not of this question's type."""
        if not isinstance(answer, bool | int | float | str):
            return None
        with suppress(ValueError):
            number, text = number_and_text(answer)
            if self.answer in _KINDS:
                fits = number is not None and (text is not None) == (self.answer == "boolean")
                return (number, text and str(bool(number)).lower()) if fits else None
            allowed = {number_and_text(each.lower()): number_and_text(each) for each in self.labels}
            return allowed.get((number, text and text.lower()))
        return None


def version_of(judge: Judge, question: OwnQuestion) -> str:
    return fingerprint(judge.model, judge.tokens, ROLE, question.name, question.prompt, question.max_chars)


def model_labels(
    lake: Lake, judge: Judge, question: OwnQuestion, episode_ids: Sequence[str], skipped: Counter[str]
) -> Iterator[tuple[AnnotationGiven, bool]]:
    """Each is recorded before it is given out, with whether the judge saw a shortened transcript."""
    lake.home.require_role("controller", AnnotationGiven.type)
    version, shortened = version_of(judge, question), set()
    judged = lake.query("SELECT episode_id FROM annotations WHERE judge_version = ?", version)

    def asked(record: EpisodeRecord) -> str:
        # It is not told the reward, which would colour its answer.
        text = transcript_text(record, None, None)
        if len(text) > question.max_chars:
            shortened.add(record.id)
            text = transcript_text(record, question.max_chars // 12, question.max_chars)
        return f"{text}\n\n{question.prompt}"

    for record, text in answers(lake, judge, asked, episode_ids, {row["episode_id"] for row in judged}, skipped):
        reply = _last_object(text)
        cited, reason = reply.get("steps") or [], reply.get("reason")
        numbers = [step.number for step in record.steps()]
        if not (value := question.typed(reply.get("answer"))):
            skipped[_UNREADABLE] += 1
        elif not isinstance(cited, list) or any(type(each) is not int or each not in numbers for each in cited):
            skipped["the judge cited a step that the episode does not have"] += 1
        else:
            label = AnnotationGiven(
                episode=record.ref,
                name=question.name,
                value=value[0],
                text=value[1],
                author=judge.name,
                comment=lake.home.masker.mask(str(reason))[:MAX_COMMENT_CHARS] if reason else None,
                judge_version=version,
                question=question.question,
                cited_steps=tuple(sorted({*cited})),
            )
            annotations.record(lake.home, [label])
            yield label, record.id in shortened


def _last_object(text: str) -> Row:
    """Models put fences, thoughts and drafts before their answer, and may quote the transcript inside it."""
    found, end = Row(), 0
    for start in (each.start() for each in re.finditer(r'\{\s*"', text)):
        if start >= end:
            with suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, start)
    return found
