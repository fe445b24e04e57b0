"""A user's MCP servers as the tools of a session, for the harness."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp.shared.exceptions import MCPError
from mcp_types import CONNECTION_CLOSED

from tracelake.core.errors import BadInput
from tracelake.rollout.mcp.servers import ServedTool, as_text, connected
from tracelake.sandbox.environment import Session
from tracelake.sandbox.tools import ToolError, tools_of


@contextmanager
def with_mcp_tools(base: type[Session], file: Path) -> Iterator[type[Session]]:
    failure = None
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(connected(file)) as tools:
        try:
            if taken := [name for name in tools if hasattr(base, name) or name in tools_of(base)]:
                raise BadInput(f'{file}: the name {taken[0]} is taken; give its server a "prefix"')
            yield type(base.__name__, (base,), {name: _method(portal, each) for name, each in tools.items()})
        except BaseException as error:
            failure = error
    if failure:
        raise failure


def _method(portal: BlockingPortal, served: ServedTool) -> Any:
    def call(_: Session, /, **arguments: object) -> str:
        try:
            result = portal.call(served.call, arguments)
        except MCPError as error:
            if error.code == CONNECTION_CLOSED:
                raise
            raise ToolError(error.message) from None
        if result.is_error:
            raise ToolError(as_text(result))
        return as_text(result)

    vars(call)["tool"] = served.tool
    return call
