"""OTLP over gRPC."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any

import grpc

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.ingest.otel.receiver import MAX_BODY_BYTES, PROTOBUF, Signal
from tracelake.server.guard import is_same
from tracelake.server.otlp_route import MAX_WAITING_BYTES, Intake
from tracelake.server.state import AppState

_METHODS: dict[str, Signal] = {
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export": "traces",
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export": "logs",
}
_AT_ONCE, _STOP_SECONDS = MAX_WAITING_BYTES // MAX_BODY_BYTES, 3


@contextmanager
def serving_grpc(state: AppState, host: str, port: int) -> Iterator[str]:
    """Gives its address."""
    # By default gRPC shares a port that is taken, and each server would get a part of the spans.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]
    server = grpc.server(ThreadPoolExecutor(_AT_ONCE), [_Services(state)], None, options, _AT_ONCE)
    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise BadInput(f"{host}:{port} cannot take OTLP over gRPC; choose another --grpc-port") from None
    server.start()
    try:
        yield f"{host}:{port}"
    finally:
        server.stop(_STOP_SECONDS).wait()


class _Services:
    def __init__(self, state: AppState) -> None:
        self._state, self._intake, self._turn = state, Intake(), Lock()

    def service(self, call: Any) -> Any:
        scheme, _, given = dict(call.invocation_metadata).get("authorization", "").partition(" ")
        if (token := self._state.token) and not (scheme.lower() == "bearer" and is_same(given, token)):
            # As a stream, it is refused before its body is read.
            return grpc.stream_unary_rpc_method_handler(_refuse)
        signal = _METHODS.get(call.method)
        return grpc.unary_unary_rpc_method_handler(partial(self._export, signal)) if signal else None

    def _export(self, signal: Signal, body: bytes, context: Any) -> bytes | None:
        try:
            with self._turn:
                return self._intake.store(self._state, body, PROTOBUF, signal, gzipped=False)
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except (TracelakeError, OSError) as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        return None


def _refuse(_: object, context: Any) -> None:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the token as `authorization: Bearer TOKEN`")
