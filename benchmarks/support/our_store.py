"""tracelake's side of the trace store benchmarks. The clock stops when SQL can read every step back."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from support import agent_steps, otlp_client
from support.agent_steps import WARM_UP

from tracelake.ingest import Recorder
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.watermarks import POSITION


@contextmanager
def command(lake: Lake, *words: str) -> Iterator[subprocess.Popen]:
    arguments = [sys.executable, "-m", "tracelake.cli.main", *words, "--home", lake.home.path]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.communicate()


@contextmanager
def serving(lake: Lake) -> Iterator[str]:
    with command(lake, "serve", "--port=0", "--json") as server:
        yield json.loads(server.stdout.readline())["url"]


def record(lake: Lake, lanes: list[list[agent_steps.Episode]], buffer: int = 0) -> float:
    """A task for each lane, with one call for a turn and another for its result. Returns when it began."""

    async def play(episodes: list[agent_steps.Episode]) -> None:
        for each in episodes:
            async with recorder.episode(each.prompt) as episode:
                for step in each.steps:
                    await episode.turn(step.thought, [(step.tool, step.arguments)])
                    await episode.result(step.result)

    async def play_all() -> None:
        await asyncio.gather(*map(play, lanes))

    with Recorder(lake.home.path, buffer=buffer) as recorder:
        began = time.perf_counter()
        asyncio.run(play_all())
    return began


def rate_by_recorder(lake: Lake, episodes: int, buffer: int = 0, interval: float = 1) -> float:
    with command(lake, "materialize", f"--interval={interval}"):
        return _warm_rate(lake, episodes, lambda lanes: record(lake, lanes, buffer))


def rate_by_otlp(lake: Lake, episodes: int) -> float:
    with serving(lake) as url:
        return _warm_rate(lake, episodes, lambda lanes: otlp_client.send(lanes, url, {}))


def _warm_rate(lake: Lake, episodes: int, send) -> float:
    """The peers get the same few episodes first."""
    send(agent_steps.lanes(WARM_UP, episodes))
    _read_back(lake, WARM_UP)
    began = send(agent_steps.lanes(episodes))
    _read_back(lake, WARM_UP + episodes)
    return episodes * agent_steps.STEPS / (time.perf_counter() - began)


def _read_back(lake: Lake, episodes: int) -> None:
    logged = sum(lake.home.log.ends().values())
    while lake.table("episodes").mark(POSITION) < logged:
        time.sleep(0.02)
    [read] = lake.query("SELECT count(observation) AS steps FROM steps")
    assert read["steps"] == episodes * agent_steps.STEPS, f"only {read['steps']} steps can be read back"
