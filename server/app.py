"""Putting the routes together, and serving them."""

import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from pathlib import Path
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from tracelake.core.errors import BadInput, NotFound, TracelakeError
from tracelake.replay.sources import Sources
from tracelake.server import addresses, json_routes, pages
from tracelake.server.background_materializer import BackgroundMaterializer, ServedLake
from tracelake.server.feed import Feed
from tracelake.server.listening import Server, guarded, listening, token_for, url_of
from tracelake.server.otlp_route import OtlpRoute
from tracelake.server.rendering import page
from tracelake.server.state import AppState
from tracelake.stream.home import Home

OTLP_HTTP_PORT, OTLP_GRPC_PORT = 4318, 4317


def serve(
    home: Home,
    host: str,
    port: int,
    query_seconds: float,
    note: Callable[[str], None],
    ready: Callable[[str, str | None], None],
    grpc_port: int | None = None,
) -> None:
    """Until it is interrupted. `ready` gets the addresses for HTTP and gRPC once connections are taken."""
    token = token_for(host)
    home.require_role("worker", "the OTLP receiver")
    lake = ServedLake(home, BackgroundMaterializer(home, note))
    with listening(host, port) as listener, closing(Feed(lake)) as feed, ExitStack() as stack:
        state = AppState(lake, lake.materializer, feed, Sources(lake), token, query_seconds)
        config, grpc_address = guarded(_app(state), token, has_login=True), None
        state.materializer.start()
        stack.callback(state.materializer.stop)
        if grpc_port is not None or port == OTLP_HTTP_PORT:
            from tracelake.server.otlp_grpc import serving_grpc

            try:
                grpc_address = stack.enter_context(
                    serving_grpc(state, host, OTLP_GRPC_PORT if grpc_port is None else grpc_port)
                )
            except BadInput as error:
                # A collector on this machine may have the usual port.
                if grpc_port is not None:
                    raise
                note(f"warning: {error}")
        _Server(config, lambda: ready(url_of(host, listener), grpc_address), feed).run([listener])


class _Server(Server):
    def __init__(self, config: uvicorn.Config, ready: Callable[[], None], feed: Feed) -> None:
        super().__init__(config, ready)
        self._feed = feed

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            # uvicorn would cancel each request, with a traceback. What was acknowledged is durable already.
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        # The server waits for its requests, and streams and long queries would not end by themselves.
        self._feed.is_closing = True
        super().handle_exit(sig, frame)


def _app(state: AppState) -> FastAPI:
    # FastAPI's own documentation pages would load their scripts from elsewhere.
    app = FastAPI(title="tracelake", version=version("tracelake"), docs_url=None, redoc_url=None)
    app.state.state = state
    for router in (pages.router, json_routes.router, OtlpRoute().router):
        app.include_router(router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (TracelakeError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explained)
    return app


def _explained(request: Request, error: Exception) -> Response:
    headers = None
    match error:
        case HTTPException():
            status, why, headers = error.status_code, str(error.detail), error.headers
        case RequestValidationError():
            status, why = 400, "; ".join(map(addresses.bad_parameter, error.errors()))
        case _:
            status, why = (
                404 if isinstance(error, NotFound) else 400 if isinstance(error, BadInput) else 503,
                str(error),
            )
    meant: dict[str, str] = {}
    if isinstance(error, NotFound) and (shorts := addresses.short_ids(request)):
        with suppress(TracelakeError), request.app.state.state.tables() as snapshot:
            # One at a time: the address that it leads to completes the next.
            for name, start in shorts:
                if meant := addresses.completions(request, snapshot, name, start):
                    why = f"Several ids start with {start}."
                    break
        if len(meant) == 1:
            return RedirectResponse(next(iter(meant.values())))
    if "text/html" in request.headers.get("accept", ""):
        return page(request, "error", status, why=why, code=status, meant=meant)
    return JSONResponse({"error": why}, status, headers)
