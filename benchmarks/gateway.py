"""What the gateway and the gate add to a call, with 64 episodes at once, and what an outside agent costs a rollout.

`model`: a stand-in endpoint takes 0.25 to 0.75 s a call, and each agent's history grows by a kilobyte a turn. A call's
added time is what it took beyond the endpoint's own time, less the same with no proxy. Ours masks each call and makes
it durable before it answers. rLLM's gateway, at its defaults, writes its trace afterwards. `ratio` is its added time
over ours.

`mcp`: a call of a tool that does nothing, through an episode's MCP endpoint (the whole time), and through `tracelake
gate` before a server on stdio (less the time of the same server on HTTP, with no gate).

`rollout`: the pilot's SmolLM2 on service-config, by examples/own_agent.py and by the built-in loop, on the same tasks
and seeds.
"""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from support import common, peers

from tracelake.core.process import tune_for_models
from tracelake.policy.config import EndpointConfig
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.config import AgentSettings
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by, open_program
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.stream.control_events import Assignment

LOAD = [sys.executable, str(Path(__file__).with_name("support") / "gateway_load.py")]
EXAMPLE = f"{Path(__file__).parents[1] / 'examples' / 'own_agent.py'}:agent"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def load(chosen, addresses: list[dict]) -> dict[str, list[float]]:
    given = json.dumps([addresses, chosen.turns, chosen.model_seconds])
    return json.loads(subprocess.run([*LOAD, "agents", given], stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def started(command: list, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def through_the_gateway(chosen, upstream: str, kind: str) -> list[float]:
    """The agents run in another process, so that the worker's does only the gateway's work."""
    episodes, found, finished = [], {}, asyncio.Event()

    async def agent(episode) -> None:
        mcp = episode.mcp_url if kind == "mcp" else None
        episodes.append({"model": f"{episode.base_url}/chat/completions", "key": episode.api_key, "mcp": mcp})
        if len(episodes) == chosen.episodes:
            try:
                found.update(await asyncio.to_thread(load, chosen, episodes))
            finally:
                finished.set()
        await finished.wait()

    program = open_program(AgentSettings(agent="benchmark:agent"), {"benchmark:agent": agent})
    assignments = [
        Assignment(assignment_id=str(n), environment="lookups", task_id=f"train-{n}", seed=n)
        for n in range(chosen.episodes)
    ]
    with common.temporary_lake() as lake:
        worker = EpisodeScheduler(EpisodeContext(lake.home, common.note), {"lookups": load_environment("lookups")})
        worker.play(driven_by(program, EndpointAgent(EndpointConfig(url=f"{upstream}/v1", model="m"), 1)), assignments)
        [row] = lake.query("SELECT count(*) FILTER (prefix = 'continued') AS calls FROM turns")
    assert row["calls"] == len(found["model"]) == chosen.episodes * (chosen.turns - 1)
    return found[kind]


def through_rllm(chosen, upstream: str) -> list[float]:
    program, url = peers.installed(chosen.peer) / "rllm-model-gateway", f"http://127.0.0.1:{(port := free_port())}"
    with tempfile.TemporaryDirectory() as folder:
        command = [
            program,
            "--host=127.0.0.1",
            f"--port={port}",
            f"--worker={upstream}/v1",
            f"--db-path={folder}/traces",
        ]
        with peers.running(command, f"{url}/health", Path(folder, "log")):
            return load(chosen, [{"model": f"{url}/sessions/{n}/v1/chat/completions"} for n in range(chosen.episodes)])[
                "model"
            ]


def through_the_gate(chosen) -> list[float]:
    rules = 'forbid (principal, action, resource) when { context.arguments.key like "secret*" };'
    with common.temporary_lake() as lake, tempfile.TemporaryDirectory() as folder:
        scope = SignedScope.issue(Scope(rules=rules), datetime.now(UTC) + timedelta(hours=1), lake.home.key)
        Path(folder, "scope").write_text(scope.model_dump_json())
        Path(folder, "servers").write_text(
            json.dumps({"mcpServers": {"a": {"command": LOAD[0], "args": [LOAD[1], "tools", "[null]"]}}})
        )
        command = [
            sys.executable,
            "-m",
            "tracelake.cli.main",
            "gate",
            "--scope=scope",
            "--mcp=servers",
            "--port=0",
            "--json",
        ]
        with started([*command, "--home", lake.home.path], cwd=folder, stdout=subprocess.PIPE) as gate:
            found = load(chosen, [{"mcp": json.loads(gate.stdout.readline())["url"]}] * chosen.episodes)["mcp"]
        assert lake.query("SELECT count(*) AS calls FROM steps") == [{"calls": chosen.episodes * chosen.turns}]
    return found


def with_no_gate(chosen) -> list[float]:
    with started([*LOAD, "tools", json.dumps([port := free_port()])]):
        wait_for(port)
        return load(chosen, [{"mcp": f"http://127.0.0.1:{port}/mcp"}] * chosen.episodes)["mcp"]


def wait_for(port: int) -> None:
    for _ in range(600):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)


def in_milliseconds(repeats: int, **sides) -> dict[str, dict[str, float]]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, measure in sides.items():
            times[name] += (found := measure())
            common.note(name, round(1000 * statistics.median(found), 2))
    cuts = {name: statistics.quantiles(each, n=20) for name, each in times.items()}
    return {name: {"median": round(1000 * each[9], 2), "p95": round(1000 * each[18], 2)} for name, each in cuts.items()}


def less(figures: dict, side: str, baseline: str) -> dict[str, float]:
    return {name: round(value - figures[baseline][name], 2) for name, value in figures[side].items()}


def rollouts(chosen) -> dict[str, object]:
    import rollout
    from tracelake.policy.checkpoints import load_checkpoint
    from tracelake.policy.model import use_threads

    use_threads(common.THREADS)
    policy, program = load_checkpoint(rollout.ADAPTER, "cpu", "float32"), open_program(AgentSettings(agent=EXAMPLE))

    def rate(outside, episodes: int = chosen.episodes) -> float:
        seconds, scripts = rollout.play(policy, "pilot", episodes, 1, "float32", outside)
        return sum(count for script in scripts for _, count in script) / seconds

    rate(program, 2)
    figures = common.in_turn(chosen.repeats, built_in=partial(rate, None), outside=partial(rate, program))
    return {"tokens_a_second": figures, "share": common.ratio(figures, "outside", "built_in")}


def main() -> None:
    shape = {"episodes": 64, "turns": 16, "model_seconds": 0.5, "repeats": 2}
    chosen = common.options(__doc__, parts=["model", "mcp", "rollout"], **shape, peer="rllm-model-gateway==0.1.0")
    figures: dict[str, object] = {}
    tune_for_models()
    with ExitStack() as cleanup:
        cleanup.enter_context(started([*LOAD, "model", json.dumps([port := free_port(), chosen.model_seconds])]))
        wait_for(port)
        upstream = f"http://127.0.0.1:{port}"
        if "model" in chosen.parts:
            found = in_milliseconds(
                chosen.repeats,
                direct=lambda: load(chosen, [{"model": f"{upstream}/v1/chat/completions"}] * chosen.episodes)["model"],
                tracelake=partial(through_the_gateway, chosen, upstream, "model"),
                rllm=partial(through_rllm, chosen, upstream),
            )
            added = {side: less(found, side, "direct") for side in ("tracelake", "rllm")}
            figures |= {"model": found | {"added_ms": added}, "ratio": common.ratio(added, "rllm", "tracelake")}
        if "mcp" in chosen.parts:
            found = in_milliseconds(
                chosen.repeats,
                episode=partial(through_the_gateway, chosen, upstream, "mcp"),
                gate=partial(through_the_gate, chosen),
                no_gate=partial(with_no_gate, chosen),
            )
            figures["mcp"] = found | {"gate_added_ms": less(found, "gate", "no_gate")}
    if "rollout" in chosen.parts:
        figures["rollout"] = rollouts(chosen)
    common.report(chosen, figures)


if __name__ == "__main__":
    main()
