"""How long each page of the dashboard takes to answer, through HTTP, on a home with 100,000 episodes.

A real `tracelake serve` is asked by one client, and the clock stops at the reply's last byte. `first_ms` is a page's
first request since the server started. `again_ms` is the median of the next ones. `after_ms` is the median of requests
that each come right after a new episode was logged, so it includes the wait for the tables to take that episode in.
`processor_ms` is the server's and its materializer's time for a request of each of the last two kinds.

`ratio` is the aim of 300 ms over the slowest `again_ms`, and `first_ratio` and `after_ratio` are the same for the
others. The first search for a text reads every message, and later ones only the new messages. support/large_home.py
describes the home. With --keep FOLDER it is built there once, and used again. --only takes a part of pages' names.
"""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlopen

from support import common
from support.large_home import Builder
from support.our_store import command

from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.upkeep.maintenance import keep_up
from tracelake.stream.home import Home

AIM_MS = 300


def pages(lake: Lake) -> dict[str, str]:
    query = """SELECT episode_id, group_id, policy_version FROM samples JOIN episodes USING (episode_id)
               WHERE samples.run_id = 'run-1' ORDER BY step DESC, ordinal LIMIT 1"""
    [middle] = lake.query(query)
    return {
        "runs": "/runs",
        "a run": "/runs/run-1",
        "a run, by tag": "/runs/run-1?by=tag",
        "two runs": "/compare?run=run-1&run=run-2",
        "episodes": "/episodes",
        "episodes, page 500": "/episodes?page=500",
        "episodes of a run that failed": "/episodes?run=run-1&result=failure&order=longest",
        "episodes with a denied call": "/episodes?calls=denied",
        "episodes by tag": "/episodes?tag=level-1",
        "episodes by annotation": "/episodes?annotation=reviewed",
        "episodes by SQL": "/episodes?where=" + quote("reward < 1 AND steps > 3"),
        "search, a rare word": "/episodes?text=PermissionError",
        "search, a common word": "/episodes?text=self",
        "an episode": f"/episodes/{middle['episode_id']}",
        "a group": f"/groups?id={quote(middle['group_id'])}",
        "lineage": "/lineage",
        "a checkpoint": f"/policies/{middle['policy_version']}",
        "evaluations": "/evaluations",
        "releases": "/releases",
        "incidents": "/incidents",
        "SQL, empty": "/sql",
        "SQL, a wide result": "/sql?q=" + quote("FROM episodes"),
    }


def processor_ms(pid: int) -> float:
    """Of the process and its children, from Linux's /proc."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    children = " ".join(each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children")).split()
    own = 1000 * (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return own + sum(processor_ms(int(each)) for each in children)


def answer_ms(url: str) -> float:
    began = time.perf_counter()
    with urlopen(url) as reply:
        assert b'id="error"' not in reply.read(), f"{url} shows an error"
    return 1000 * (time.perf_counter() - began)


def measure(url: str, pid: int, builder: Builder, repeats: int) -> dict[str, object]:
    def after_an_episode() -> float:
        builder.trace()
        builder.journal.commit()
        return answer_ms(url)

    figures, processor = {"first_ms": round(answer_ms(url))}, {}
    # A release is checked in the background, which would be counted against whatever came next.
    while b"being checked" in urlopen(url).read():
        time.sleep(1)
    for name, ask in {"again": lambda: answer_ms(url), "after": after_an_episode}.items():
        before = processor_ms(pid)
        figures[f"{name}_ms"] = round(statistics.median(ask() for _ in range(repeats)))
        processor[name] = round((processor_ms(pid) - before) / repeats)
    return figures | {"processor_ms": processor}


if __name__ == "__main__":
    chosen = common.options(__doc__, episodes=100_000, repeats=5, keep="", only="")
    with tempfile.TemporaryDirectory() as scratch, Home(Path(chosen.keep or scratch)) as home:
        if not (lake := open_lake(home)).length:
            common.note("building the home")
            Builder(lake).build(chosen.episodes)
        # Or the server would begin with a clean-up that is due.
        keep_up(lake)
        [sizes] = lake.query("SELECT count(*) AS episodes, (SELECT count(*) FROM events) AS events FROM episodes")
        assert sizes["episodes"] >= chosen.episodes, f"{home.path} holds too few episodes; delete it"
        paths, figures = {name: path for name, path in pages(lake).items() if chosen.only in name}, {}
        with command(lake, "serve", "--port=0", "--json") as server:
            address = json.loads(server.stdout.readline())["url"]
            # The materializer is a process that takes a moment to start.
            answer_ms(f"{address}/api/status")
            for name, path in paths.items():
                figures[name] = measure(address + path, server.pid, Builder(lake), chosen.repeats)
                common.note(name, figures[name])
    kinds = {"ratio": "again_ms", "first_ratio": "first_ms", "after_ratio": "after_ms"}
    ratios = {name: round(AIM_MS / max(each[kind] for each in figures.values()), 2) for name, kind in kinds.items()}
    common.report(chosen, sizes | {"pages": figures} | ratios)
