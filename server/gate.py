"""`tracelake gate`, on stdio or HTTP."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import uvloop
from mcp.server.stdio import stdio_server
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tracelake.core.background import in_background
from tracelake.rollout.mcp.proxy import gated
from tracelake.rollout.mcp.serving import over_http
from tracelake.sandbox.gate import Approver
from tracelake.server.listening import Server, guarded, listening, token_for, url_of
from tracelake.stream.home import Home

Note = Callable[[str], None]


def on_stdio(home: Home, scope: Path, servers: Path, note: Note) -> None:
    async def serve() -> None:
        async with gated(home, scope, servers, note) as server, stdio_server(cast(Any, _lines())) as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    uvloop.run(serve())


def on_http(
    home: Home, scope: Path, servers: Path, note: Note, approver: Approver, address: tuple[str, int], ready: Note
) -> None:
    """Any client could answer a question that was sent to it, so approvals are asked for here."""
    token = token_for(address[0])

    async def serve() -> None:
        async with gated(home, scope, servers, note, approver) as server, over_http(server) as app:
            url = f"{url_of(address[0], listener)}/mcp"
            await Server(guarded(_only_at("/mcp", app), token), lambda: ready(url)).serve([listener])

    with listening(*address) as listener:
        uvloop.run(serve())


async def _lines() -> AsyncIterator[str]:
    """The SDK's own reader cannot be cancelled, so no signal would end the gate while its client is silent."""
    stdin = open(0, "rb", closefd=False)  # noqa: SIM115
    while line := await asyncio.shield(asyncio.wrap_future(in_background(stdin.readline)[0])):
        yield line.decode(errors="surrogateescape")


def _only_at(path: str, app: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        is_there = scope["type"] == "http" and scope["path"].removesuffix("/") == path
        # The server cancels what is still under way when it stops, and would print that as a fault.
        with suppress(asyncio.CancelledError):
            await (app if is_there else JSONResponse({"error": f"the gate is at {path}"}, 404))(scope, receive, send)

    return route
