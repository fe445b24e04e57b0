"""Policies that guess without investigating. Validation plays them to find an answer that leaks.

Each would fail for its citations alone, so each is judged by the one check that it tries to guess.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tracelake.sandbox.environment import BlindPolicy, Script, Task
from tracelake.sandbox.investigation.case import MOST, close_case
from tracelake.sandbox.investigation.citations import mentions
from tracelake.sandbox.investigation.environment import TWINS, Investigation
from tracelake.sandbox.investigation.graph import Disposition, Story
from tracelake.sandbox.investigation.verifier import RECORDS_SHOWN, RIGHT_DISPOSITION, RIGHT_ENTITIES

_LEARNED_FROM = 300
_ECHOED_AT_ONCE = 20


def blind_policies(environment: Investigation[Any], size: int) -> Iterator[BlindPolicy]:
    """`size` is how many sets of twins each level has at least."""

    def first(families: int) -> list[str]:
        return [f"validation-{number}" for number in range(families * len(TWINS))]

    families = max(size * environment.levels, 2)
    twins, one_in_three = first(families), 1 / len(TWINS)
    malicious = [each for each in first(2 * families) if environment.draw(each).disposition == "malicious"]
    for disposition in TWINS:
        constant = partial(_always, disposition)
        yield BlindPolicy(f"always answering {disposition}", constant, twins, RIGHT_DISPOSITION, one_in_three)
    by_alert = partial(_answer, _learn_from_alerts(environment))
    yield BlindPolicy("going by the alert alone", by_alert, twins, RIGHT_DISPOSITION, one_in_three)
    yield BlindPolicy("flagging everything", partial(_everything, environment), malicious[:families], RIGHT_ENTITIES, 0)
    # Where the alert names them all, there is nothing to guess.
    stories = {each: environment.story(environment.draw(each)) for each in malicious}
    if open_ended := {name: story for name, story in stories.items() if _unnamed(story)}:
        odds = [1 / math.comb(len(_suspects(environment, each)), len(_unnamed(each))) for each in open_ended.values()]
        rarest = partial(_rarest, environment)
        yield BlindPolicy("naming the rarest values", rarest, list(open_ended), RIGHT_ENTITIES, sum(odds) / len(odds))
    yield BlindPolicy("citing by echo", partial(_echoed, environment), malicious[:families], RECORDS_SHOWN, 0)


def _always(disposition: Disposition, _: Task) -> Script:
    return close_case(disposition, (), ())


def _answer(choose: Callable[[Task], Disposition], task: Task) -> Script:
    return close_case(choose(task), (), ())


def _learn_from_alerts(environment: Investigation[Any]) -> Callable[[Task], Disposition]:
    """Naive Bayes on the words of the training tasks' alerts."""
    counts = {each: Counter[str]() for each in TWINS}
    for draw in (environment.draw(f"train-{number}") for number in range(_LEARNED_FROM)):
        counts[draw.disposition].update(_words(environment.story(draw).alert))
    return lambda task: max(TWINS, key=lambda each: sum(math.log1p(counts[each][w]) for w in _words(task.prompt)))


def _words(text: str) -> Sequence[str]:
    return sorted(set(re.findall(r"\w+", text)))


def _everything(environment: Investigation[Any], task: Task) -> Script:
    truth = environment.truth(task)
    named = [each for each in sorted(truth.story.entities) if mentions(task.prompt, each)]
    entities = [*named, *_suspects(environment, truth.story)]
    return close_case("malicious", entities[:MOST], [each.id for each in truth.evidence.records[:MOST]])


def _rarest(environment: Investigation[Any], task: Task) -> Script:
    """It is told how many to name, and which of those in the alert."""
    story = environment.story(environment.draw(task.id))
    counts, wanted = _suspects(environment, story), _unnamed(story)
    shuffled = story.draw.rng("ties").sample(sorted(counts), len(counts))
    guessed = sorted(shuffled, key=counts.__getitem__)[: len(wanted)]
    return close_case("malicious", [*sorted(story.entities - wanted), *guessed], ())


def _echoed(environment: Investigation[Any], task: Task) -> Script:
    """It is told the right records, and prints them itself."""
    truth = environment.truth(task)
    relevant = set(truth.story.events)
    records = [each for each in truth.evidence.records if each.event in relevant][:_ECHOED_AT_ONCE]
    if printing := environment.echo("\n".join(" ".join([each.id, *each.marks]) for each in records)):
        yield printing
    yield from close_case("malicious", sorted(truth.story.entities), [each.id for each in records])


def _unnamed(story: Story) -> frozenset[str]:
    return frozenset(each for each in story.entities if not mentions(story.alert, each))


def _suspects(environment: Investigation[Any], story: Story) -> Counter[str]:
    """How many events each entity is in, of those that the alert does not name."""
    counts = Counter(entity for event in environment.events(story) for entity in event.entities)
    counts.update(dict.fromkeys(story.entities, 0))
    return Counter({name: count for name, count in sorted(counts.items()) if not mentions(story.alert, name)})
