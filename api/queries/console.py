"""A user's own SQL."""

from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.views import VIEWS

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
    "Cost by model": "SELECT model, count(*) AS turns, count(cost) AS priced, sum(cost) AS dollars\n"
    "FROM turns GROUP BY model ORDER BY dollars DESC",
}
_columns: dict[str, list[tuple[str, str]]] = {}


def schema(snapshot: Snapshot) -> dict[str, list[tuple[str, str]]]:
    """It is the same for every home, and slow to work out."""
    for name in sorted({*SCHEMAS, *VIEWS} - _columns.keys()):
        _columns[name] = [(row[0], row[1]) for row in snapshot.tuples(f"DESCRIBE {name}")]
    return dict(sorted(_columns.items()))
