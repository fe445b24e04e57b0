"""Asking a model for its opinion of episodes."""

from collections import Counter
from typing import TYPE_CHECKING

from tracelake.api.reader import Reader, episodes_chosen
from tracelake.policy.config import endpoint_named, require_learner
from tracelake.stream.control_events import OpinionGiven

if TYPE_CHECKING:
    from tracelake.evaluation.judge import Question


class Judging(Reader):
    def judge(
        self, model: str, *episodes: str, where: str | None = None, question: "Question" = "report", tokens: int = 512
    ) -> tuple[list[OpinionGiven], Counter[str]]:
        """Record a model's opinions, which change no reward. Returns them, and why others were skipped."""
        from tracelake.evaluation.judge import endpoint_judge, local_judge, opinions

        given, skipped = [], Counter[str]()
        with self._writing() as lake:
            chosen = episodes_chosen(lake, episodes, where)
            if endpoint := endpoint_named(model):
                judge = endpoint_judge(model, endpoint, tokens)
            else:
                require_learner()
                from tracelake.training.policies.names import named_generator

                judge = local_judge(model, named_generator(lake, model, temperature=0), tokens)
            for opinion in opinions(lake, judge, question, chosen, skipped):
                given.append(opinion)
                self._progress("judging", len(given) + skipped.total(), len(chosen))
        return given, skipped
