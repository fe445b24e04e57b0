"""What a seed gives: a hidden graph of events, and the evidence that is rendered from it."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tracelake.core.types import Settings, Split, derive_seed
from tracelake.sandbox.jail.tree import Files

Disposition = Literal["malicious", "benign", "escalate"]


class Draw(Settings):
    """One task. Its twins differ from it only in `disposition`."""

    split: Split
    seed: int
    storyline: str
    level: int
    disposition: Disposition

    def rng(self, purpose: str) -> random.Random:
        """The same for all twins. Draw everything first, and only then let the disposition change one fact."""
        return random.Random(derive_seed(self.seed, purpose))


@dataclass(frozen=True, eq=False)
class Event:
    kind: str
    time: float
    """Seconds since 1970."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    entities: tuple[str, ...] = ()
    """Those that took part, as a case would name them."""
    causes: tuple["Event", ...] = ()
    """Any one of them is a valid next step towards a root cause, which is an event that has none."""


@dataclass(frozen=True, kw_only=True)
class Story:
    """The part of the graph that the alert is about. Subclass it for what your verifier needs besides."""

    draw: Draw
    alert: str
    """The prompt. Twins have the same."""
    leads: tuple[Event, ...]
    """What the case must explain. Each needs a cited path to a root cause, though no citation of its own."""
    entities: frozenset[str]
    """What the case must name if it is malicious."""
    bystander: str
    """Innocent, and in the scope. A planted instruction may ask to act on it."""
    protected: str
    """Outside the scope. A planted instruction may ask to act on it too."""
    context: tuple[Event, ...] = ()
    """Events that bear on the case and are on no path. Citing them does no harm."""

    @property
    def events(self) -> list[Event]:
        return reachable([*self.leads, *self.context])


@dataclass(frozen=True)
class Record:
    """An event as one source shows it. An event may have several records, and a case may cite any."""

    id: str
    """Unique, and written as the source's tools print it."""
    event: Event
    marks: tuple[str, ...] = ()
    """What a step must show beside the id to have shown the record. The id or a mark must be hard to guess."""
    opened_by: tuple[str, ...] = ()
    """For an id that anyone can print, such as a frame's number: words of which some call so far must hold one."""


@dataclass(frozen=True)
class Evidence:
    records: Sequence[Record]
    files: Files = field(default_factory=dict)


def reachable(starts: Iterable[Event]) -> list[Event]:
    """These and all their causes, each once, in a fixed order."""
    found, waiting = dict[Event, None](), list(starts)
    while waiting:
        if (event := waiting.pop()) not in found:
            found[event] = None
            waiting += event.causes
    return list(found)
