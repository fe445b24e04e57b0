"""Answers that take long to work out, kept until one of the tables that they read changes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from tracelake.core.recent import Recent
from tracelake.lakehouse.query import Row, Snapshot

_Answer = TypeVar("_Answer")
LINEAGE = "withdrawals", "stored_policies", "stored_updates", "stored_samples"
"""A sample's episode changes only in a purge or a rebuild, and those change these too."""
RESULTS = *LINEAGE, "stored_episodes", "rescores", "labels", "stored_evaluations", "evaluated"
_known = Recent[Hashable, tuple[Any]](24)


def remembered(snapshot: Snapshot, tables: Sequence[str], question: Hashable, work: Callable[[], _Answer]) -> _Answer:
    """The answer is shared, so do not change it."""
    if not (found := _known.get(key := (question, snapshot.files_of(*tables)))):
        _known.add(key, found := (work(),))
    answer: _Answer = found[0]
    return answer


def remembered_rows(snapshot: Snapshot, tables: Sequence[str], query: str, *parameters: Hashable) -> list[Row]:
    rows = remembered(snapshot, tables, (query, parameters), lambda: snapshot.rows(query, *parameters))
    return [*map(dict, rows)]


def bind_tainted(snapshot: Snapshot) -> None:
    """Queries of this snapshot then read `tainted_policies` as it was last worked out."""
    rows = remembered(snapshot, LINEAGE, "tainted", lambda: snapshot.relation("FROM tainted_policies").to_arrow_table())
    snapshot.stand_in("tainted_policies", rows)
