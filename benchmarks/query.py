"""Ten typical queries on 2 million events, against DuckDB on bare Parquet.

Ours is `home.sql` on a home that is open already and was never maintained: it looks at the log, opens the newest
versions, binds the views and runs. The peer is a connection that is open already, with a view on one Parquet file for
each table, which DuckDB wrote itself. Both give an Arrow table, and neither keeps file contents between queries.
A query's ratio is the peer's time over ours. `ratio` is that of the ten together, and `least_ratio` the worst one's.
"""

import random
import statistics
import time

import duckdb
from support import agent_steps, common

import tracelake
from tracelake.ingest.messages import scored
from tracelake.ingest.transcript import Call, Transcript
from tracelake.lakehouse.lake import Lake

QUERIES = {
    "events by type": "SELECT type, count(*) FROM events GROUP BY 1 ORDER BY 1",
    "one episode's events": "SELECT seq, payload FROM events WHERE stream_id = '{episode}' ORDER BY seq",
    "a payload field": "SELECT payload->>'status', count(*) FROM events WHERE type = 'episode.ended' GROUP BY 1",
    "success by dataset": "SELECT dataset, count(*), sum(success::INT) FROM episodes GROUP BY 1 ORDER BY 1",
    "the newest episodes": "SELECT episode_id, reward FROM episodes ORDER BY ended_at DESC, episode_id LIMIT 50",
    "errors by tool": "SELECT tool, count(*), sum(is_error::INT) FROM steps GROUP BY 1 ORDER BY 1",
    "one episode's steps": "SELECT * FROM steps WHERE episode_id = '{episode}' ORDER BY step",
    "text search": "SELECT count(*) FROM steps WHERE observation LIKE '%PermissionError%'",
    "steps with their episodes": """SELECT dataset, tool, count(*) FROM steps JOIN episodes USING (episode_id)
                                    WHERE NOT success AND is_error GROUP BY ALL ORDER BY ALL""",
    "tokens by episode": """SELECT episode_id, sum(completion_tokens) AS tokens FROM turns GROUP BY 1
                            ORDER BY tokens DESC, episode_id LIMIT 10""",
}


def fill(lake: Lake, episodes: int, steps: int = agent_steps.STEPS) -> None:
    journal, rng = lake.home.journal(), random.Random(0)
    for number in range(episodes):
        episode, transcript = agent_steps.episode(number, steps), Transcript(end=scored(float(rng.random() < 0.7)))
        transcript.message("user", episode.prompt)
        for step in episode.steps:
            transcript.turn(step.thought, [Call(step.tool, step.arguments)], completion_tokens=rng.randrange(500))
            transcript.result(step.result, is_error=rng.random() < 0.1)
        stream = journal.new_stream("ep", None)
        started = transcript.started(source="recorder", dataset=f"set-{number % 12}", task_id=f"task-{number}")
        for payload in (started, *transcript.middle, *transcript.ending()):
            stream.add(payload)
        if (number + 1) % (15_000 // (2 * steps + 2)) == 0 or number == episodes - 1:
            journal.commit()
            lake.refresh()


def bare(lake: Lake) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"enable_external_file_cache": False})
    for name in ("events", "episodes", "turns", "steps"):
        file = str(lake.home.path / f"{name}.parquet")
        connection.read_parquet(lake.table(name).files()).write_parquet(file, compression="zstd")
        connection.read_parquet(file).create_view(name)
    return connection


def timed(ask) -> tuple[float, object]:
    began = time.perf_counter()
    answer = ask()
    return 1000 * (time.perf_counter() - began), answer


def episodes_for(events: int) -> int:
    return -(-events // (2 * agent_steps.STEPS + 2))


if __name__ == "__main__":
    chosen = common.options(__doc__, events=2_000_000, repeats=5)
    with common.temporary_lake() as lake, tracelake.open(lake.home.path) as home:
        fill(lake, episodes := episodes_for(chosen.events))
        peer, figures = bare(lake), {}
        [(middle,)] = peer.sql(f"SELECT episode_id FROM episodes ORDER BY 1 LIMIT 1 OFFSET {episodes // 2}").fetchall()
        for name, text in QUERIES.items():
            query = text.format(episode=middle)
            sides = lambda: home.sql(query), lambda: peer.sql(query).to_arrow_table()  # noqa: B023
            runs = [[timed(side) for side in sides] for _ in range(chosen.repeats)]
            assert runs[0][0][1].to_pylist() == runs[0][1][1].to_pylist(), f"the answers to {name!r} differ"
            mine, theirs = (round(statistics.median(run[side][0] for run in runs), 1) for side in (0, 1))
            figures[name] = {"tracelake_ms": mine, "duckdb_ms": theirs, "ratio": round(theirs / mine, 2)}
        events = lake.length
    mine, theirs = (sum(each[side] for each in figures.values()) for side in ("tracelake_ms", "duckdb_ms"))
    ratios = {"ratio": round(theirs / mine, 2), "least_ratio": min(each["ratio"] for each in figures.values())}
    common.report(chosen, {"events": events, "queries": figures} | ratios)
