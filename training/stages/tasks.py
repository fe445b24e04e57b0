"""The order in which training tasks are drawn. Environments take turns in proportion to their weights."""

import heapq
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, zip_longest
from typing import TypeVar

from tracelake.core.types import Split, derive_seed
from tracelake.sandbox.environment import Environment

Drawn = tuple[Environment, str]
Item = TypeVar("Item")


def tagged(
    environment: Environment, split: Split, tags: Collection[str] = (), skip_tags: Collection[str] = ()
) -> Sequence[str]:
    """The ids of the tasks that have all of `tags`, and none of `skip_tags`."""
    task_ids, wanted, unwanted = environment.task_ids(split), set(tags), set(skip_tags)
    if not wanted and not unwanted:
        return task_ids
    return [each for each in task_ids if wanted <= (own := set(environment.tags_of(each))) and not own & unwanted]


def demonstrated(
    environments: Sequence[Environment],
    weights: Mapping[str, float],
    tag_shares: Mapping[str, float],
    seed: int,
    *,
    even_kinds: bool = False,
    tags: Collection[str] = (),
) -> Iterator[Drawn]:
    """Each task at most once. With `even_kinds`, the sets of tags take turns."""

    def kept(environment: Environment) -> Iterator[str]:
        rng, task_ids = random.Random(seed), tagged(environment, "train", tags)
        for task_id in rng.sample(task_ids, len(task_ids)):
            if not tag_shares or all(rng.random() < tag_shares.get(tag, 1) for tag in environment.tags_of(task_id)):
                yield task_id

    def in_turns(environment: Environment) -> Iterator[str]:
        return filter(None, chain.from_iterable(zip_longest(*_by_kind(environment, kept(environment)))))

    return _mixed(environments, weights, in_turns if even_kinds else kept)


def practised(
    environments: Sequence[Environment],
    weights: Mapping[str, float],
    seed: int,
    *,
    even_kinds: bool = False,
    tags: Collection[str] = (),
    skip_tags: Collection[str] = (),
) -> Iterator[Drawn]:
    """Without end. No task comes again before all others of its environment, or with `even_kinds` of its kind."""

    def source(environment: Environment) -> Iterator[str]:
        task_ids, name = tagged(environment, "train", tags, skip_tags), environment.name
        if not even_kinds:
            return _epochs(task_ids, seed, name)
        kinds = [_epochs(own, seed, name, own[0]) for own in _by_kind(environment, task_ids)]
        return map(next, _epochs(kinds, seed, name))

    return _mixed(environments, weights, source)


def _epochs(items: Sequence[Item], *seed: object) -> Iterator[Item]:
    for epoch in count() if items else ():
        yield from random.Random(derive_seed(*seed, epoch)).sample(items, len(items))


def _by_kind(environment: Environment, task_ids: Iterable[str]) -> list[list[str]]:
    kinds: dict[tuple[str, ...], list[str]] = {}
    for task_id in task_ids:
        kinds.setdefault(environment.tags_of(task_id), []).append(task_id)
    return list(kinds.values())


def _mixed(
    environments: Sequence[Environment], weights: Mapping[str, float], source: Callable[[Environment], Iterator[str]]
) -> Iterator[Drawn]:
    def timed(environment: Environment) -> Iterator[tuple[float, Drawn]]:
        for number, task_id in enumerate(source(environment)):
            yield (number + 0.5) / weights.get(environment.name, 1), (environment, task_id)

    return (drawn for _, drawn in heapq.merge(*map(timed, environments), key=lambda each: each[0]))
