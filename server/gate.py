"""`tracelake gate`, on stdio or HTTP."""

from collections.abc import Callable
from pathlib import Path

import uvicorn
import uvloop
from mcp.server.stdio import stdio_server

from tracelake.rollout.mcp.proxy import gated
from tracelake.rollout.mcp.serving import over_http
from tracelake.sandbox.gate import Approver
from tracelake.server.listening import guarded, listening, token_for, url_of
from tracelake.stream.home import Home

Note = Callable[[str], None]


def on_stdio(home: Home, scope: Path, servers: Path, note: Note) -> None:
    async def serve() -> None:
        async with gated(home, scope, servers, note) as server, stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    uvloop.run(serve())


def on_http(
    home: Home, scope: Path, servers: Path, note: Note, approver: Approver, address: tuple[str, int], ready: Note
) -> None:
    """Any client could answer a question that was sent to it, so approvals are asked for here."""
    token = token_for(address[0])

    async def serve() -> None:
        async with gated(home, scope, servers, note, approver) as server, over_http(server) as app:
            ready(f"{url_of(address[0], listener)}/mcp")
            await uvicorn.Server(guarded(app, token)).serve([listener])

    with listening(*address) as listener:
        uvloop.run(serve())
