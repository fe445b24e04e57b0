"""Asking a model for its opinion of episodes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tracelake.api.reader import Reader, episodes_chosen
from tracelake.core.errors import BadInput
from tracelake.core.files import validated
from tracelake.evaluation.agreement import Agreement, agreement
from tracelake.policy.config import endpoint_named, require_learner
from tracelake.stream.control_events import AnnotationGiven, OpinionGiven

if TYPE_CHECKING:
    from tracelake.evaluation.judge import Judge, Question

_MAX_CONCURRENCY = 256


@dataclass
class ModelLabels:
    annotations: list[AnnotationGiven] = field(default_factory=list, repr=False)
    """The new ones."""
    skipped: Counter[str] = field(default_factory=Counter)
    shortened: int = 0
    """How many of them rest on a transcript that was cut."""
    agreement: Agreement | None = None
    """With people's labels of the same name, if the episodes have any."""


class Judging(Reader):
    def judge(
        self,
        model: str,
        *episodes: str,
        where: str | None = None,
        question: "Question" = "report",
        tokens: int = 512,
        concurrency: int = 8,
    ) -> tuple[list[OpinionGiven], Counter[str]]:
        """Record a model's opinions, which change no reward. Returns them, and why others were skipped."""
        from tracelake.evaluation.judge import opinions

        if question not in ("report", "explain"):
            raise BadInput("a question of your own needs a name for its answers: give --name, or call `label`")
        given, skipped = [], Counter[str]()
        with self._writing() as lake:
            chosen = episodes_chosen(lake, episodes, where)
            for opinion in opinions(lake, self._judge(model, tokens, concurrency), question, chosen, skipped):
                given.append(opinion)
                self._progress("judging", len(given) + skipped.total(), len(chosen))
        return given, skipped

    def label(
        self,
        model: str,
        *episodes: str,
        question: str,
        name: str,
        answer: str = "boolean",
        where: str | None = None,
        tokens: int = 512,
        concurrency: int = 8,
        max_chars: int = 48_000,
    ) -> ModelLabels:
        """Have a model answer your own question as `boolean`, `number`, or one of some labels between commas."""
        from tracelake.evaluation.questions import OwnQuestion, model_labels, version_of

        asked = {"question": question, "name": name, "answer": answer, "max_chars": max_chars}
        own, found = validated(OwnQuestion, asked, "judge"), ModelLabels()
        with self._writing() as lake:
            chosen, judge = episodes_chosen(lake, episodes, where), self._judge(model, tokens, concurrency)
            for annotation, was_shortened in model_labels(lake, judge, own, chosen, found.skipped):
                found.annotations.append(annotation)
                found.shortened += was_shortened
                self._progress("judging", len(found.annotations) + found.skipped.total(), len(chosen))
            found.agreement = agreement(lake, version_of(judge, own), chosen, is_number=answer == "number")
        return found

    def _judge(self, model: str, tokens: int, concurrency: int) -> "Judge":
        from tracelake.evaluation.judge import endpoint_judge, local_judge

        if not 1 <= concurrency <= _MAX_CONCURRENCY:
            raise BadInput(f"--concurrency: not a number from 1 to {_MAX_CONCURRENCY}")
        if endpoint := endpoint_named(model):
            return endpoint_judge(model, endpoint, tokens, concurrency)
        require_learner()
        from tracelake.training.policies.names import named_generator

        return local_judge(model, named_generator(self._lake, model, temperature=0), tokens)
