"""What the gateway's MCP endpoint and the gate's have in common."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import CallToolRequestParams, CallToolResult, TextContent
from starlette.types import ASGIApp

MAX_REQUEST_BYTES = 32 * 2**20


@asynccontextmanager
async def over_http(server: Server[Any]) -> AsyncIterator[ASGIApp]:
    """Without sessions, which the newest revision has dropped. Clients of the older ones work too."""
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=MAX_REQUEST_BYTES
    )
    async with manager.run():
        yield manager.handle_request


def arguments_text(asked: CallToolRequestParams) -> str:
    return json.dumps(asked.arguments or {}, ensure_ascii=False)


def text_result(text: str, is_error: bool) -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text=text)], is_error=is_error)
