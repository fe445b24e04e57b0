"""The rules on addresses and tokens that every server of ours has."""

import os
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from tracelake.core.errors import BadInput
from tracelake.server.guard import Guard, is_loopback
from tracelake.stream.config import TOKEN_VARIABLE

_SHORTEST_TOKEN = 16
_MAX_REQUEST_HEAD_BYTES = 2**18


def token_for(host: str) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE) or None
    how = f"set {TOKEN_VARIABLE} to {_SHORTEST_TOKEN} or more random characters, as from `openssl rand -hex 24`"
    if token is None and not is_loopback(host):
        raise BadInput(f"--host {host}: other machines could reach it, so it needs a token; {how}")
    if token and (len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable())):
        raise BadInput(f"the token is too short, or is not printable ASCII; {how}")
    return token


def listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BadInput(f"{host}:{port}: {error.strerror}; choose another --port or --host") from None
    # Connections inherit it. Without it, a reply's body waits 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def guarded(app: ASGIApp, token: str | None, *, has_login: bool = False) -> uvicorn.Config:
    return uvicorn.Config(
        Guard(app, token, has_login=has_login),
        log_level="error",
        lifespan="off",
        loop="asyncio",
        http="h11",
        server_header=False,
        timeout_graceful_shutdown=3,
        h11_max_incomplete_event_size=_MAX_REQUEST_HEAD_BYTES,
        # A trainer's client may not answer a ping while its model is busy.
        ws_ping_timeout=None,
    )


class Server(uvicorn.Server):
    """It calls `ready` once it handles signals, since whoever learns its address may stop it at once."""

    def __init__(self, config: uvicorn.Config, ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._ready = ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()
