"""A user's own MCP servers, from the usual `mcpServers` file."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import mcp_types
from jsonschema import SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client
from pydantic import AliasChoices, BaseModel, Field, model_validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from tracelake.core.errors import BadInput, TracelakeError, first_cause
from tracelake.core.files import read_text, validated
from tracelake.sandbox.tools import Tool

_START_SECONDS, _MAX_TOOLS = 120, 10_000
_CLIENTS_OWN = {"alwaysAllow", "autoApprove", "description", "name", "timeout", "trust"}
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class _Server(BaseModel, extra="forbid"):
    """An unknown key is refused, since it may be meant to withhold something."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "streamable_http", "sse"] | None = Field(
        default=None, validation_alias=AliasChoices("type", "transport")
    )
    disabled: bool = False
    enabled: bool = True
    disabled_tools: list[str] = Field(default=[], alias="disabledTools")
    prefix: str = ""

    @model_validator(mode="before")
    @classmethod
    def _without_the_clients_own(cls, given: object) -> object:
        return (
            {key: value for key, value in given.items() if key not in _CLIENTS_OWN}
            if isinstance(given, dict)
            else given
        )

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"the type {self.type} does not go with `{'command' if self.command else 'url'}`")
        return self


class _File(BaseModel):
    servers: dict[str, _Server] = Field(validation_alias=AliasChoices("mcpServers", "servers"), min_length=1)


@dataclass(frozen=True)
class ServedTool:
    tool: Tool
    listed: mcp_types.Tool
    """As its server lists it."""
    client: Client

    async def call(self, arguments: Mapping[str, Any]) -> mcp_types.CallToolResult:
        return await self.client.call_tool(self.listed.name, dict(arguments))


@asynccontextmanager
async def connected(file: Path) -> AsyncIterator[dict[str, ServedTool]]:
    """All their tools, by name. A name never depends on the other servers, since a scope's rules go by it."""
    servers = {
        name: each
        for name, each in validated(_File, read_text(file), file).servers.items()
        if each.enabled and not each.disabled
    }
    tools: dict[str, ServedTool] = {}
    failure = None
    # The clients' task groups would wrap an error that passed through them.
    async with AsyncExitStack() as cleanup:
        for name, server in servers.items():
            try:
                async with asyncio.timeout(_START_SECONDS):
                    for each in await _tools_of(_expanded(server), cleanup):
                        if tools.setdefault(each.tool.name, each) is not each:
                            raise BadInput(f'another tool is named {each.tool.name}; give this server a "prefix"')
            except Exception as error:
                cause = first_cause(error)
                kind, words = (
                    (BadInput, str(cause))
                    if isinstance(cause, BadInput)
                    else (TracelakeError, f"it did not start: {cause!r}")
                )
                failure = kind(f"{file}: mcpServers.{name}: {words}")
                break
        else:
            try:
                yield tools
            except TracelakeError as error:
                failure = error
    if failure:
        raise failure


def as_text(result: mcp_types.CallToolResult) -> str:
    """For a model, or the record. A part that is no text leaves its kind in brackets."""
    parts = [getattr(getattr(each, "resource", each), "text", None) for each in result.content]
    texts = [f"[{each.type}]" if text is None else text for each, text in zip(result.content, parts, strict=True)]
    if not any(parts) and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(texts)


def _expanded(server: _Server) -> _Server:
    def value(found: re.Match[str]) -> str:
        if (text := os.environ.get(found[1], found[2])) is None:
            raise BadInput(f"the variable {found[1]} is not set")
        return text

    def expand(given: Any) -> Any:
        if isinstance(given, dict):
            return {name: expand(each) for name, each in given.items()}
        return (
            _VARIABLE.sub(value, given)
            if isinstance(given, str)
            else [*map(expand, given)]
            if isinstance(given, list)
            else given
        )

    return server.model_copy(update=expand(server.model_dump()))


async def _tools_of(server: _Server, cleanup: AsyncExitStack) -> list[ServedTool]:
    transport: Any
    if server.command:
        transport = StdioServerParameters(command=server.command, args=server.args, env=server.env, cwd=server.cwd)
    elif server.type == "sse":
        transport = sse_client(str(server.url), server.headers)
    else:
        http = await cleanup.enter_async_context(create_mcp_http_client(server.headers))
        transport = streamable_http_client(str(server.url), http_client=http, keep_open_on_network_error=True)
    client = await cleanup.enter_async_context(Client(transport, validate_tool_results=False))
    listed, cursor = list[mcp_types.Tool](), None
    for _ in range(_MAX_TOOLS):
        listed += (page := await client.list_tools(cursor=cursor)).tools
        if not (cursor := page.next_cursor) or len(listed) > _MAX_TOOLS:
            break
    if unknown := set(server.disabled_tools) - {each.name for each in listed}:
        raise BadInput(f"disabledTools: it has no tool named {min(unknown)}")
    if cursor:
        raise BadInput(f"it lists more than {_MAX_TOOLS} tools")
    return [
        ServedTool(_as_tool(server.prefix + each.name, each), each, client)
        for each in listed
        if each.name not in server.disabled_tools
    ]


def _as_tool(name: str, listed: mcp_types.Tool) -> Tool:
    """Arguments must fit the schema, or "true" could slip past a rule on true, for a server that takes both."""
    kind = validator_for(listed.input_schema)
    try:
        kind.check_schema(listed.input_schema)
    except SchemaError as error:
        raise BadInput(f"the schema of {name} is not valid: {error.message}") from None
    # With a registry of its own, it fetches no schema that another refers to.
    validator = kind(listed.input_schema, registry=Registry())

    class Arguments(BaseModel, extra="allow"):
        @model_validator(mode="before")
        @classmethod
        def _fit(cls, values: object) -> object:
            try:
                if fault := best_match(validator.iter_errors(values)):
                    raise ValueError(f"{fault.json_path}: {fault.message[:500]}")
            except Unresolvable as error:
                raise ValueError(f"the tool's schema refers to {error.ref}, which is not in it") from None
            return values

    return Tool(name, listed.description or "", Arguments, external=True, schema=listed.input_schema)
