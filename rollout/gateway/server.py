"""The gateway's HTTP side. One serves a whole process, on loopback and inside each agent's jail."""

import asyncio
import hashlib
import hmac
import json
import os
import re
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import mcp_types
import uvicorn
import uvloop
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from tracelake.rollout.gateway.apis.anthropic import Messages
from tracelake.rollout.gateway.apis.base import MODEL_NAME, Api, ChatRequest, Refusal, Reply, reading
from tracelake.rollout.gateway.apis.chat import ChatCompletions
from tracelake.rollout.gateway.apis.responses import Responses
from tracelake.rollout.gateway.link import Link
from tracelake.rollout.mcp.serving import MAX_REQUEST_BYTES, arguments_text, over_http, text_result
from tracelake.stream.episode_events import RequestRefused, ToolCall

# OpenAI's clients add no /v1 to a base URL, and Anthropic's add one.
_ROUTE = re.compile(r"/(?P<episode>[^/]+)/(?:mcp/(?P<key>[^/]+)|(?:v1/)*(?P<route>.*?))/?")
_KEEP_ALIVE_SECONDS = 5


@dataclass
class _Sent:
    """A request, kept so that a retry of it gets the same reply."""

    reply: Future[Reply | Refusal]
    connection: Request | None
    """Until it is answered."""
    was_lost: bool = False


@dataclass
class _Open:
    link: Link
    apis: dict[str, Api] = field(
        default_factory=lambda: {
            "chat/completions": ChatCompletions(),
            "responses": Responses(),
            "messages": Messages(),
        }
    )
    sent: dict[bytes, _Sent] = field(default_factory=dict)


class Gateway:
    def __init__(self) -> None:
        self._episodes: dict[str, _Open] = {}
        self._loop, self._state = uvloop.new_event_loop(), ServerState()
        # A client must never find that the connection which it is about to use has just been closed.
        self._config = uvicorn.Config(
            self, log_config=None, access_log=False, proxy_headers=False, ws="none", timeout_keep_alive=3600
        )
        self._config.load()
        threading.Thread(target=self._loop.run_forever, name="tracelake-gateway", daemon=True).start()
        tools = Server(
            "tracelake", on_list_tools=_list_tools, on_call_tool=_call_tool, get_tool_input_schema=lambda _: None
        )
        self._serving_mcp = over_http(tools)
        self._mcp = asyncio.run_coroutine_threadsafe(self._keep_mcp(started := Future[ASGIApp]()), self._loop)
        self._mcp_app = started.result()
        listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._listen(listener, {})

    @staticmethod
    def running() -> "Gateway":
        return _of_process(os.getpid())

    def open(self, link: Link) -> None:
        self._episodes[link.id] = _Open(link)

    def close(self, link: Link) -> None:
        self._episodes.pop(link.id, None)

    @contextmanager
    def serving_jail(self, link: Link, listener: socket.socket) -> Iterator[None]:
        """This socket leads to that episode and no other, and no other socket leads to it."""
        server = self._listen(listener, {"episode": _Open(link)})
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(server.close)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), _ROUTE.fullmatch(scope["path"])
        opened = scope["state"].get("episode") or (path and self._episodes.get(path["episode"]))
        response: ASGIApp
        try:
            if not (path and opened and _holds_key(request, path, opened.link)):
                raise Refusal.of(401, "authentication_error", "the key does not open this episode, or it has ended")
            scope["link"] = opened.link
            response = self._mcp_app if path["key"] else await _respond(request, path["route"], opened)
        except Refusal as refusal:
            if opened:
                opened.link.put(RequestRefused(status=refusal.status, reason=str(refusal)))
            response = _refused(refusal)
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _keep_mcp(self, started: Future[ASGIApp]) -> None:
        async with self._serving_mcp as app:
            started.set_result(app)
            await asyncio.Event().wait()

    def _listen(self, listener: socket.socket, state: dict[str, Any]) -> asyncio.AbstractServer:
        protocol = partial(HttpToolsProtocol, self._config, self._state, state)
        serving = self._loop.create_server(protocol, sock=listener, backlog=4096)
        return asyncio.run_coroutine_threadsafe(serving, self._loop).result()


@cache
def _of_process(process: int) -> Gateway:
    return Gateway()


def _holds_key(request: Request, path: re.Match[str], link: Link) -> bool:
    headers = request.headers
    keys = [path["key"]] if path["key"] else [headers.get("x-api-key", ""), headers.get("authorization", "")[7:]]
    return path["episode"] == link.id and any(hmac.compare_digest(each.encode(), link.key.encode()) for each in keys)


async def _respond(request: Request, route: str, opened: _Open) -> Response:
    if (request.method, route) == ("GET", "models"):
        model = {"id": MODEL_NAME, "object": "model", "type": "model", "created": 0, "owned_by": "tracelake"}
        return _as_json({"object": "list", "data": [model], "has_more": False})
    if request.method != "POST" or not (route in opened.apis or route.startswith("tools/")):
        raise Refusal.of(404, "not_found_error", f"the gateway has no {request.method} /{route[:200]}")
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_REQUEST_BYTES:
            raise Refusal.of(413, "request_too_large", f"a request may have {MAX_REQUEST_BYTES // 2**20} MiB")
    if route not in opened.apis:
        call = ToolCall.model_validate({"tool": route.removeprefix("tools/"), "arguments": bytes(content) or "{}"})
        result = await asyncio.wrap_future(opened.link.call(call))
        return PlainTextResponse(result.text, 422 if result.is_error else 200)
    with reading("the request"):
        body = dict(**from_json(content, allow_inf_nan=False))
    asked = (api := opened.apis[route]).read(body)
    asked.size = len(content)
    sent = await _send_once(request, hashlib.sha256(content).digest(), asked, opened)
    waiting = asyncio.wrap_future(sent.reply)
    if asked.stream and not (await asyncio.wait([waiting], timeout=_KEEP_ALIVE_SECONDS))[0]:
        return StreamingResponse(_kept_alive(api, asked, waiting, sent), media_type="text/event-stream")
    reply = await waiting
    sent.was_lost, sent.connection = await request.is_disconnected(), None
    if isinstance(reply, Refusal):
        return _refused(reply)
    if asked.stream:
        return Response(_as_events(api, asked, reply), media_type="text/event-stream")
    return _as_json(api.write(asked, reply))


async def _send_once(request: Request, digest: bytes, asked: ChatRequest, opened: _Open) -> _Sent:
    """An equal request is a new sample, unless its client calls it a retry or gave up on the first."""
    earlier = opened.sent.get(digest)
    is_retry = earlier and (
        request.headers.get("x-stainless-retry-count", "0") != "0"
        or earlier.was_lost
        or (earlier.connection is not None and await earlier.connection.is_disconnected())
    )
    sent = opened.sent[digest] = _Sent(earlier.reply if earlier and is_retry else opened.link.ask(asked), request)
    return sent


async def _kept_alive(
    api: Api, asked: ChatRequest, waiting: asyncio.Future[Reply | Refusal], sent: _Sent
) -> AsyncIterator[bytes]:
    """Replies are sampled whole, and clients give up on a stream that stays silent."""
    try:
        while not waiting.done():
            yield b": waiting\n\n"
            await asyncio.wait([waiting], timeout=_KEEP_ALIVE_SECONDS)
    finally:
        sent.was_lost, sent.connection = not waiting.done(), None
    reply = waiting.result()
    yield _event("error", _error(reply)) if isinstance(reply, Refusal) else _as_events(api, asked, reply)


def _as_events(api: Api, asked: ChatRequest, reply: Reply) -> bytes:
    return b"".join(_event(*each) for each in api.events(api.write(asked, reply)))


def _event(name: str | None, data: object) -> bytes:
    # Some clients split lines at Unicode's separators too.
    return (
        f"event: {name}\n" * bool(name) + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    ).encode()


def _error(refusal: Refusal) -> dict[str, object]:
    """Both OpenAI's and Anthropic's clients read it."""
    kind = "invalid_request_error" if refusal.status == 400 else refusal.code
    return {"type": "error", "error": {"type": kind, "code": refusal.code, "message": str(refusal)}}


def _refused(refusal: Refusal) -> Response:
    return _as_json(_error(refusal), refusal.status)


def _as_json(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def _link_of(context: ServerRequestContext[Any, Any]) -> Link:
    assert context.request is not None
    link: Link = context.request.scope["link"]
    return link


async def _list_tools(context: ServerRequestContext[Any, Any], _: object) -> mcp_types.ListToolsResult:
    tools = _link_of(context).tools
    return mcp_types.ListToolsResult(
        tools=[
            mcp_types.Tool(name=each.name, description=each.description, input_schema=each.parameters) for each in tools
        ]
    )


async def _call_tool(
    context: ServerRequestContext[Any, Any], asked: mcp_types.CallToolRequestParams
) -> mcp_types.CallToolResult:
    call = ToolCall(tool=asked.name, arguments=arguments_text(asked))
    return text_result(*await asyncio.wrap_future(_link_of(context).call(call)))
