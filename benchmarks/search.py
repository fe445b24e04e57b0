"""`search` on a million events, against DuckDB's ILIKE on bare Parquet.

Ours is `home.search` on a home that is open already, and also the whole command with the start of Python. The peer is
an open connection to one Parquet file of `messages`, which DuckDB wrote itself; it finds the episodes, and no excerpts.
`ratio` is the peer's time over that of `home.search`, for all the texts together.
"""

import statistics
import subprocess
import sys

import duckdb
from query import episodes_for, fill, timed
from support import common

import tracelake

TEXTS = "PermissionError", "import os", "self", "no such words here"


def medians(home, peer: duckdb.DuckDBPyConnection, text: str, repeats: int) -> dict[str, float]:
    command = [sys.executable, "-m", "tracelake.cli.main", "search", text, "--json", "--home", home.path]
    query = "SELECT DISTINCT episode_id FROM messages WHERE text ILIKE ?"
    sides = {
        "tracelake_ms": lambda: {row["episode_id"] for row in home.search(text)},
        "duckdb_ms": lambda: {each for (each,) in peer.execute(query, [f"%{text}%"]).fetchall()},
        "command_ms": lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
    }
    runs = [{name: timed(side) for name, side in sides.items()} for _ in range(repeats)]
    found = runs[0]["tracelake_ms"][1]
    assert found == runs[0]["duckdb_ms"][1], f"the answers for {text!r} differ"
    return {"episodes": len(found)} | {name: round(statistics.median(run[name][0] for run in runs)) for name in sides}


if __name__ == "__main__":
    chosen = common.options(__doc__, events=1_000_000, repeats=5)
    with common.temporary_lake() as lake, tracelake.open(lake.home.path) as home:
        fill(lake, episodes_for(chosen.events))
        with lake.snapshot() as snapshot:
            messages = snapshot.relation("FROM messages").to_arrow_reader()
            peer, file = duckdb.connect(config={"enable_external_file_cache": False}), str(home.path / "m.parquet")
            peer.from_arrow(messages).write_parquet(file, compression="zstd")
        peer.read_parquet(file).create_view("messages")
        figures, events = {text: medians(home, peer, text, chosen.repeats) for text in TEXTS}, lake.length
    mine, theirs = (sum(each[side] for each in figures.values()) for side in ("tracelake_ms", "duckdb_ms"))
    common.report(chosen, {"events": events, "texts": figures, "ratio": round(theirs / mine, 2)})
