"""How soon the event stream delivers, what it costs a writer, and how quickly pages come.

A recorder writes 200 events a second while 10 clients, in another process, listen to `tracelake serve`. A delay runs
from the return of the recorder's call to the event's arrival. The writer's slowdown is how much longer it takes for
the same work than with no server running: at that pace (`paced`), and with no rest between calls (`flat_out`), where
all share the machine's cores. `ratio` is 250 ms over the 95th percentile of the delays. Pages are then timed on a home
of 100,000 episodes, one of them with 200 turns.
"""

import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from query import fill
from support import agent_steps, common, our_store

from tracelake.core.process import collect_less_often
from tracelake.ingest import Recorder
from tracelake.lakehouse.lake import Lake
from tracelake.stream.home import Locations
from tracelake.stream.log.broker import Broker

RATE, CLIENTS, LIMIT_MS = 200, 10, 250


def write(lake: Lake, events: int, rate: float) -> dict:
    """An agent that works for a fixed time between its calls, so that a slower call slows all that follows."""
    text, durable, calls = agent_steps.episode(0).steps[0].result, [], []
    with Recorder(lake.home.path) as recorder, recorder.episode("live") as episode:
        began = time.perf_counter()
        for _ in range(events):
            before = time.perf_counter()
            episode.turn(text)
            durable.append(time.perf_counter())
            calls.append(durable[-1] - before)
            time.sleep(1 / rate if rate else 0)
        seconds = time.perf_counter() - began
    return {"episode": episode.id, "durable": durable, "seconds": seconds, "call_ms": 1000 * statistics.fmean(calls)}


def listen(url: str, pipe) -> None:
    """On Linux, processes share the clock."""

    async def client() -> tuple[list, asyncio.Task]:
        reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
        writer.write(b"GET /api/events/stream HTTP/1.0\r\nHost: localhost\r\n\r\n")
        await reader.readuntil(b"retry:")
        parts = []

        async def keep_reading() -> None:
            with suppress(asyncio.CancelledError):
                while part := await reader.read(2**20):
                    parts.append((time.perf_counter(), part))
            writer.close()

        return parts, asyncio.create_task(keep_reading())

    async def clients() -> list:
        started = [await client() for _ in range(CLIENTS)]
        pipe.send("listening")
        await asyncio.to_thread(pipe.recv)
        return [parts for parts, _ in started]

    pipe.send([arrivals(parts) for parts in asyncio.run(clients())])


def arrivals(parts: list[tuple[float, bytes]]) -> dict[tuple[str, int], float]:
    found, rest = {}, b""
    for moment, part in parts:
        *lines, rest = (rest + part).split(b"\n")
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: ")):
            assert found.setdefault((event["stream_id"], event["seq"]), moment) == moment, "an event came twice"
    return found


@contextmanager
def audience(lake: Lake):
    """Its list is filled, with each client's arrivals, when the block ends."""
    ours, theirs = multiprocessing.Pipe()
    with our_store.serving(lake) as url:
        multiprocessing.get_context("spawn").Process(target=listen, args=(url, theirs), daemon=True).start()
        ours.recv()
        # Not timed: the server's start, and its reading of what was written while none ran.
        fetch_ms(f"{url}/api/status")
        time.sleep(3)
        yield (heard := [])
        time.sleep(1)
        ours.send("stop")
        heard += ours.recv()


def streaming(lake: Lake, seconds: int, repeats: int) -> dict:
    # A broker that has just started is still compiling its own code.
    write(lake, 20 * RATE, 0)
    # The rest between calls that gives the wanted rate with no server.
    rate = 1 / max(1e-4, 1 / RATE - write(lake, 3 * RATE, 2 * RATE)["call_ms"] / 1000 - 1e-4)
    works = {"paced": (RATE * seconds, rate), "flat_out": (RATE * seconds, 0)}
    alone, watched, delays = ({name: [] for name in works} for _ in range(3))
    for _ in range(repeats):
        for name, work in works.items():
            alone[name].append(write(lake, *work))
        with audience(lake) as heard:
            for name, work in works.items():
                watched[name].append(write(lake, *work))
        for name, runs in watched.items():
            moments = list(enumerate(runs[-1]["durable"], 1))
            delays[name] += [1000 * (each[runs[-1]["episode"], seq] - at) for each in heard for seq, at in moments]

    def median(runs: list[dict], name: str) -> float:
        return statistics.median(each[name] for each in runs)

    return {
        name: {
            "events_a_second": round(work[0] / median(watched[name], "seconds")),
            "delay_ms": {f"p{at}": round(statistics.quantiles(delays[name], n=100)[at - 1], 1) for at in (50, 95, 99)},
            "call_ms": [round(median(side[name], "call_ms"), 2) for side in (alone, watched)],
            "slowdown": round(median(watched[name], "seconds") / median(alone[name], "seconds") - 1, 3),
        }
        for name, work in works.items()
    }


def page_times(episodes: int) -> dict[str, float]:
    with common.temporary_lake() as lake:
        fill(lake, episodes - 1, steps=3)
        fill(lake, 1, steps=200)
        [longest] = lake.query("SELECT episode_id FROM episodes WHERE turns = 200")
        pages = {
            "runs": "/runs",
            "episodes": "/episodes",
            "episodes, filtered": "/episodes?result=tool+error&dataset=set-3",
            "episodes, the last page": f"/episodes?page={episodes // 50}",
            "an episode of 200 turns": f"/episodes/{longest['episode_id']}",
            "sql": "/sql?q=" + quote("SELECT tool, count(*) FROM steps GROUP BY 1"),
        }
        with our_store.serving(lake) as url:
            return {name: statistics.median(fetch_ms(url + path) for _ in range(5)) for name, path in pages.items()}


def fetch_ms(url: str) -> int:
    began = time.perf_counter()
    with urllib.request.urlopen(url) as reply:
        reply.read()
    return round(1000 * (time.perf_counter() - began))


if __name__ == "__main__":
    chosen = common.options(__doc__, seconds=10, repeats=3, episodes=100_000, log="embedded")
    collect_less_often()
    with ExitStack() as stack:
        home_lake = stack.enter_context(common.temporary_lake())
        if chosen.log == "kafka":
            broker = stack.enter_context(Broker(Path(stack.enter_context(tempfile.TemporaryDirectory())), 0))
            home_lake.home.remember(Locations(kafka=broker.address))
        figures = streaming(home_lake, chosen.seconds, chosen.repeats)
    pages = {"page_ms": page_times(chosen.episodes)} if chosen.episodes else {}
    common.report(chosen, figures | pages | {"ratio": round(LIMIT_MS / figures["paced"]["delay_ms"]["p95"], 2)})
