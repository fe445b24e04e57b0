"""A user's own SQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import BoundedSemaphore

from tracelake.core.errors import BadInput
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.views import VIEWS
from tracelake.server.state import AppState

EXAMPLES = {
    "Tool calls that fail": "SELECT tool, count(*) AS calls, count(*) FILTER (is_error) AS errors\n"
    "FROM steps GROUP BY tool ORDER BY errors DESC, calls DESC",
    "What the gate denied": "SELECT episode_id, tool, arguments, reason\nFROM steps WHERE decision = 'deny' LIMIT 100",
    "Success by environment": "SELECT environment, dataset, split, count(*) AS episodes, avg(success::INT) AS success\n"
    "FROM episodes GROUP BY ALL ORDER BY episodes DESC",
    "Checks that fail": "SELECT environment, c.name, count(*) AS failures\n"
    "FROM episodes, unnest(checks) AS t(c) WHERE NOT c.passed GROUP BY ALL ORDER BY failures DESC",
    "Reward by update": "SELECT run_id, step, reward, entropy\nFROM updates WHERE stage = 'rl' ORDER BY run_id, step",
    "Search the observations": "SELECT episode_id, step, tool, observation\n"
    "FROM steps WHERE observation ILIKE '%denied%' LIMIT 100",
}
_TURNS = BoundedSemaphore(2)


@contextmanager
def results(state: AppState, query: str, *, reveal: bool) -> Iterator[tuple[list[str], Iterator[tuple[object, ...]]]]:
    """Without `reveal`, the content of quarantined episodes is not in the tables."""
    if not _TURNS.acquire(timeout=state.query_seconds):
        raise BadInput("SQL: other queries are still running; try again")
    try:
        with state.tables() as snapshot:
            if not reveal:
                snapshot.conceal_quarantined()
            yield snapshot.select(query)
    finally:
        _TURNS.release()


def schema(snapshot: Snapshot) -> dict[str, list[tuple[str, str]]]:
    names = sorted({*SCHEMAS, *VIEWS})
    return {name: [(row[0], row[1]) for row in snapshot.tuples(f"DESCRIBE {name}")] for name in names}
