"""The two ends of the gateway benchmark, each a process that costs little: a stand-in model, and many agents."""

import asyncio
import json
import random
import socket
import sys
import time
from urllib.parse import urlsplit

import uvloop

TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "description": "Look a record up.", "parameters": {"type": "object"}},
    }
]
REVISION = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": REVISION, "io.modelcontextprotocol/clientCapabilities": {}}
LOG_LINE = "Jan 31 09:30:{:02} gateway sshd[{}]: Failed password for invalid user admin from 192.0.2.{} port 51122\n"


async def read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = head.lower().partition(b"content-length:")[2].partition(b"\r\n")[0]
    return head, await reader.readexactly(int(length or 0))


async def stand_in(port: int, seconds: float) -> None:
    """It takes from half to one and a half times `seconds`, and its reply's text says how long."""
    rng = random.Random(0)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while not reader.at_eof():
            try:
                _, body = await read_message(reader)
            except (asyncio.IncompleteReadError, ConnectionError):
                return
            began = time.perf_counter()
            await asyncio.sleep(seconds * rng.uniform(0.5, 1.5) if body else 0)
            function = {"name": "look", "arguments": json.dumps({"key": str(rng.randrange(10**6))})}
            call = {"id": f"call_{rng.randrange(10**9)}", "type": "function", "function": function}
            message = {"role": "assistant", "content": str(time.perf_counter() - began), "tool_calls": [call]}
            reply = {"choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": {"prompt_tokens": 9}}
            content = json.dumps(reply).encode()
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
                % (len(content), content)
            )

    await (
        await asyncio.start_server(serve, sock=socket.create_server(("127.0.0.1", port), backlog=1024))
    ).serve_forever()


class Connection:
    def __init__(self, url: str) -> None:
        self._url, self._ends = urlsplit(url), None

    async def post(self, body: dict, **headers: str) -> tuple[dict, float]:
        reader, writer = self._ends = self._ends or await asyncio.open_connection(self._url.hostname, self._url.port)
        content = json.dumps(body).encode()
        headers |= {"Host": self._url.netloc, "Content-Type": "application/json", "Content-Length": str(len(content))}
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        began = time.perf_counter()
        writer.write(f"POST {self._url.path} HTTP/1.1\r\n{lines}\r\n".encode() + content)
        head, answer = await read_message(reader)
        seconds = time.perf_counter() - began
        assert b" 200 " in head[:15], head + answer
        return json.loads(answer), seconds


async def agent(number: int, given: dict, turns: int, seconds: float, found: dict[str, list[float]]) -> None:
    """Its history grows by a kilobyte a turn. Without a model, it only waits as long between its calls."""
    rng, messages = random.Random(number), [{"role": "user", "content": f"Task {number}."}]
    model, tools = (given.get(each) and Connection(given[each]) for each in ("model", "mcp"))
    await asyncio.sleep(rng.uniform(0, seconds))
    for turn in range(turns):
        if model:
            body = {"model": "m", "messages": messages, "tools": TOOLS}
            reply, taken = await model.post(body, Authorization=f"Bearer {given.get('key')}")
            said = reply["choices"][0]["message"]
            # The first call opens the connections.
            found["model"] += [taken - float(said["content"])] * bool(turn)
            text = "".join(LOG_LINE.format(turn, rng.randrange(10**5), rng.randrange(256)) for _ in range(10))
            messages += [said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": text}]
        else:
            await asyncio.sleep(seconds * rng.uniform(0.5, 1.5))
        if tools:
            params = {"name": "look", "arguments": {"key": str(rng.randrange(10**6))}, "_meta": META}
            headers = {"Accept": "application/json, text/event-stream", "Mcp_Method": "tools/call", "Mcp_Name": "look"}
            body = {"jsonrpc": "2.0", "id": turn, "method": "tools/call", "params": params}
            reply, taken = await tools.post(body, MCP_Protocol_Version=REVISION, **headers)
            assert not reply["result"].get("isError"), reply
            found["mcp"] += [taken] * bool(turn)


async def agents(addresses: list[dict], turns: int, seconds: float) -> None:
    found: dict[str, list[float]] = {"model": [], "mcp": []}
    await asyncio.gather(*(agent(number, each, turns, seconds, found) for number, each in enumerate(addresses)))
    print(json.dumps(found))


def tool_server(port: int | None) -> None:
    import lookup_text
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("records", log_level="ERROR")

    @server.tool()
    async def look(key: str) -> str:
        return lookup_text.record(key)

    server.run("streamable-http", port=port, json_response=True) if port else server.run()


if __name__ == "__main__":
    role, given = sys.argv[1], json.loads(sys.argv[2])
    tool_server(*given) if role == "tools" else uvloop.run({"model": stand_in, "agents": agents}[role](*given))
