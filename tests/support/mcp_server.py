"""A user's own MCP server. Each call that reaches it adds a line to the file that its argument names."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("firewall")


def witness(line):
    with Path(sys.argv[1]).open("a") as file:
        file.write(f"{line}\n")


@server.tool()
def read_log(path: str, force: bool = False) -> dict[str, str]:
    """Read a log."""
    witness(f"read {path}")
    return {"path": path, "token": os.environ.get("LOG_TOKEN", "")}


@server.tool()
def block(address: str) -> str:
    """Block an address."""
    witness(f"block {address}")
    return "blocked"


@server.tool()
def wipe() -> str:
    """Remove all rules."""
    witness("wipe")
    return "wiped"


@server.tool()
async def chart(meet: int = 1) -> Image:
    """Waits until so many calls have come."""
    witness("chart")
    while Path(sys.argv[1]).read_text().count("chart") < meet:
        await asyncio.sleep(0.01)
    return Image(data=b"picture", format="png")


if __name__ == "__main__":
    server.run()
