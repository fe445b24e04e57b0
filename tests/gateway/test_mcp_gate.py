"""`tracelake gate` and `harness --mcp`, before a real MCP server."""

import asyncio
import json
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest
import uvicorn
from commands import SUPPORT, as_json, environment, spawn, tracelake, wait_for
from mcp import Client, StdioServerParameters
from mcp_types import ElicitResult
from playing import REPORT, files_of, logged, sql
from scripted_model import in_turn, scripted_model
from serving import Server

from tracelake.core.errors import BadInput
from tracelake.rollout.mcp import call_log
from tracelake.rollout.mcp.proxy import gated
from tracelake.rollout.mcp.serving import over_http
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import call
from tracelake.server.listening import guarded, listening, url_of

SECRET = "ghp_" + "aB3dE5gH7jK9" * 3
SCOPE = Scope(
    tools=("read_log", "block", "chart", "report"),
    approve_tools=("block",),
    rules="""forbid (principal, action, resource) when { context.tool == "read_log" }
             unless { context.arguments.path like "/var/log/*" };
             forbid (principal, action, resource)
             when { context.arguments has force && context.arguments.force == true };""",
)


class Files:
    def __init__(self, lake, folder):
        self.home, self.scope, self.servers, self.witness = lake.home, *(folder / each for each in ("s", "m", "w"))
        server = {"command": sys.executable, "args": [f"{SUPPORT}/mcp_server.py", str(self.witness)]}
        self.server = server | {"env": {"LOG_TOKEN": f"${{NO_SUCH_VARIABLE:-{SECRET}}}"}}
        self.servers.write_text("\ufeff" + json.dumps({"mcpServers": {"firewall": self.server}}))
        self.witness.touch()
        self.sign()

    def sign(self, scope=SCOPE, hours=1):
        signed = SignedScope.issue(scope, datetime.now(UTC) + timedelta(hours=hours), self.home.key)
        self.scope.write_text(signed.model_dump_json())

    @property
    def forwarded(self):
        return self.witness.read_text().splitlines()


@pytest.fixture
def files(lake, tmp_path):
    return Files(lake, tmp_path)


def person(*answers):
    given = iter(answers)

    async def answer(_, asked):
        assert "block" in asked.message and "192.0.2." in asked.message
        return ElicitResult(action="accept", content={"allow": next(given)})

    return answer


async def said(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


async def names(client):
    return [each.name for each in (await client.list_tools(cache_mode="bypass")).tools]


def test_it_decides_by_name_and_arguments_and_fails_closed(lake, files, monkeypatch):
    monkeypatch.setattr(call_log, "_LOG_PATIENCE_SECONDS", 0)

    async def use():
        async with gated(lake.home, files.scope, files.servers, print) as server:
            async with Client(server, elicitation_callback=person(True, False)) as client:
                assert await names(client) == ["read_log", "block", "chart"]
                whole = await client.call_tool("read_log", {"path": "/var/log/[masked:1]"})
                assert whole.structured_content == {"path": "/var/log/[masked:1]", "token": SECRET}
                for arguments, words in [
                    ({"path": "/etc/shadow"}, "denied: the scope does not allow call on read_log with these"),
                    ({"path": "/var/log/../../etc/shadow"}, "denied: the argument path climbs out"),
                    ({"path": "/var/log/a", "force": True}, "denied"),
                    ({"path": "/var/log/a", "force": "true"}, "invalid call: $.force"),
                    ({"path": "/var/log/a", "more": {"__entity": {}}}, "denied"),
                ]:
                    assert (await said(client, "read_log", **arguments)).startswith(words)
                assert (await said(client, "wipe")).startswith("denied")
                assert await said(client, "block", address="192.0.2.1") == "blocked"
                assert "approval" in await said(client, "block", address="192.0.2.2")
                charts = await asyncio.gather(*(client.call_tool("chart", {"meet": 2}) for _ in range(2)))
                assert [each.content[0].type for each in charts] == ["image", "image"]
                forwarded = files.forwarded
                files.sign(hours=-1)
                assert "expired" in await said(client, "chart") and await names(client) == []
                files.scope.unlink()
                assert await said(client, "chart") == "denied: there is no scope"
                files.sign()
                (log := lake.home.path / "log.sqlite").rename(away := log.with_name("away"))
                assert "could not be recorded" in await said(client, "chart")
                away.rename(log)
                assert files.forwarded == forwarded
            async with Client(server) as unable_to_ask:
                assert "approval" in await said(unable_to_ask, "block", address="192.0.2.3")

    asyncio.run(use())
    assert files.forwarded == ["read /var/log/[masked:1]", "block 192.0.2.1", "chart", "chart"]
    assert sql(lake, "SELECT decision, count(*), count(*) FILTER (is_error) FROM steps GROUP BY 1 ORDER BY 1") == [
        ("allow", 5, 1),
        ("deny", 9, 9),
        ("invalid", 1, 1),
    ]
    assert not any(SECRET.encode() in each for each in files_of(lake.home.path))


def test_on_stdio_with_an_older_client_a_call_is_durable_before_it_is_forwarded(lake, files):
    command = StdioServerParameters(
        command=str(Path(sys.executable).with_name("tracelake")),
        args=["gate", "--scope", str(files.scope), "--mcp", str(files.servers)],
        env=environment(lake.home.path),
    )

    async def use():
        async with Client(command, mode="legacy", elicitation_callback=person(True)) as client:
            waiting = asyncio.create_task(client.call_tool("chart", {"meet": 2}))
            while not files.forwarded:
                await asyncio.sleep(0.01)
            assert sum(b'"gate.decided"' in each.value for each in logged(lake.home.log)) == 1
            await asyncio.gather(waiting, client.call_tool("chart"))
            assert await said(client, "block", address="192.0.2.1") == "blocked"
            [gate] = (each for each in psutil.Process().children() if "gate" in each.cmdline())
            gate.terminate()
            await asyncio.to_thread(wait_for, lambda: not gate.is_running() or gate.status() == "zombie", 20)

    asyncio.run(use())
    assert sql(lake, "SELECT source, steps, authorized, reward FROM episodes") == [("gate", 3, True, None)]


def test_over_http_it_wants_its_token_and_takes_no_approval_from_the_client(lake, files):
    token, options = "t" * 20, ["--scope", files.scope, "--mcp", files.servers, "--port=0", "--json"]
    assert "needs a token" in tracelake(lake.home.path, "gate", *options, "--host=0.0.0.0", exits=2).stderr
    with spawn(lake.home.path, "gate", *options, TRACELAKE_TOKEN=token) as gate:
        try:
            url = json.loads(gate.stdout.readline())["url"]

            async def use(url):
                async with Client(url, elicitation_callback=person(True)) as client:
                    return await said(client, "block", address="192.0.2.1")

            assert "approval" in asyncio.run(use(url.replace("//", f"//token:{token}@")))
            paths = ["/mcp", "/login", "/static/a"]
            assert [Server(url, gate).ask(each, "{}").status for each in paths] == [401] * 3
        finally:
            gate.terminate()
        assert "Traceback" not in gate.communicate(timeout=30)[1]
    assert files.forwarded == [] and sql(lake, "SELECT decision FROM steps") == [("deny",)]


def test_a_yes_that_comes_after_the_client_has_left_runs_nothing(lake, files):
    asked, answer = threading.Event(), threading.Event()

    def approver(_):
        asked.set()
        return answer.wait(30)

    async def use():
        async with gated(lake.home, files.scope, files.servers, print, approver) as server, over_http(server) as app:
            serving = uvicorn.Server(guarded(app, None))
            running = asyncio.create_task(serving.serve([listener := listening("127.0.0.1", 0)]))
            async with Client(url_of("127.0.0.1", listener)) as client:
                waiting = asyncio.create_task(said(client, "block", address="192.0.2.1"))
                await asyncio.to_thread(asked.wait, 30)
                waiting.cancel()
            await asyncio.sleep(0.2)
            answer.set()
            serving.should_exit = True
            await running

    asyncio.run(use())
    assert files.forwarded == [] and sql(lake, "SELECT decision FROM steps") == [("deny",)]


def test_a_scope_or_a_file_that_would_not_hold_is_refused(lake, files):
    async def start():
        async with gated(lake.home, files.scope, files.servers, print):
            pass

    files.servers.write_text(json.dumps({"mcpServers": {"a": {"command": "${NO_SUCH_VARIABLE}"}}}))
    with pytest.raises(BadInput, match=r"mcpServers\.a: the variable NO_SUCH_VARIABLE is not set"):
        asyncio.run(start())
    files.servers.write_text(json.dumps({"servers": {"a": {"command": "a", "excludeTools": ["wipe"]}}}))
    with pytest.raises(BadInput, match=r"servers\.a\.excludeTools: unknown key"):
        asyncio.run(start())
    files.sign(Scope(read=("logs/*",)))
    with pytest.raises(BadInput, match="do not say what they read"):
        asyncio.run(start())


def test_the_harness_takes_an_endpoint_an_outside_agent_and_mcp_servers(lake, files):
    files.servers.write_text(json.dumps({"mcpServers": {"firewall": files.server}}))
    with scripted_model(in_turn(call("read_log", path="/var/log/auth"), call("wipe"), REPORT)) as model:
        words = ["harness", model.name, "--task=Look.", "--scope", files.scope, "--mcp", files.servers]
        assert "--serves" in tracelake(lake.home.path, *words, exits=1).stderr
        row = as_json(lake.home.path, *words, "--unreleased", "--agent=outside_agents:loop", exits=1)["episode"]
    assert (row["agent_name"], row["authorized"], row["outcome"]) == ("outside_agents:loop", False, "fixed")
    assert files.forwarded == ["read /var/log/auth"] and "[masked:1]" in model.seen[1]["messages"][-1]["content"]
