"""OTLP over HTTP."""

import asyncio
import json

from fastapi import APIRouter, Request, Response
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess
from starlette.requests import ClientDisconnect

from tracelake.core.errors import TracelakeError
from tracelake.ingest.otel.receiver import JSON, MAX_BODY_BYTES, PROTOBUF, Signal, TooLarge, receive
from tracelake.lakehouse.materializer.erasure import purged_episodes
from tracelake.lakehouse.watermarks import PURGE_SEEN
from tracelake.server.state import AppState, State

MAX_WAITING_BYTES = 8 * MAX_BODY_BYTES
_UPLOAD_SECONDS = 60


class _Busy(Exception):
    pass


class Intake:
    """For one request at a time."""

    def __init__(self) -> None:
        self._purged: tuple[int, set[str]] = 0, set()

    def store(self, state: AppState, body: bytes, kind: str, signal: Signal, *, gzipped: bool) -> bytes:
        lake = state.lake
        if (last_purge := lake.table("events").mark(PURGE_SEEN)) != self._purged[0]:
            self._purged = last_purge, purged_episodes(lake)
        reply = receive(lake.home, body, kind, gzipped=gzipped, purged=self._purged[1], signal=signal)
        state.materializer.expect()
        return reply


class OtlpRoute:
    """Requests are decoded one at a time, and those that wait for their turn may hold only so much memory."""

    def __init__(self) -> None:
        self._turn, self._waiting_bytes, self._intake = asyncio.Lock(), 0, Intake()
        self.router = APIRouter()
        self.router.post("/v1/traces")(self.export_traces)
        self.router.post("/v1/logs")(self.export_logs)

    async def export_traces(self, request: Request, state: State) -> Response:
        """OpenTelemetry spans, as protobuf or JSON, plain or gzip. 200 means that they are durable."""
        return await self._export(request, state, "traces")

    async def export_logs(self, request: Request, state: State) -> Response:
        """The messages of a model's call, as OpenTelemetry log records that name its span. Others are rejected."""
        return await self._export(request, state, "logs")

    async def _export(self, request: Request, state: AppState, signal: Signal) -> Response:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        encoding = request.headers.get("content-encoding", "identity").lower()
        if kind not in (PROTOBUF, JSON) or encoding not in ("identity", "gzip"):
            return _failure(JSON, 415, f"send {PROTOBUF} or {JSON}, plain or with gzip")
        try:
            return Response(await self._take(request, state, kind, signal, encoding == "gzip"), media_type=kind)
        except TooLarge as error:
            return _failure(kind, 413, str(error))
        except (TimeoutError, ClientDisconnect):
            return _failure(kind, 408, f"the request did not arrive whole within {_UPLOAD_SECONDS} seconds")
        except ValueError as error:
            return _failure(kind, 400, str(error))
        except _Busy:
            return _failure(kind, 429, "spans come faster than they can be stored")
        except (TracelakeError, OSError) as error:
            return _failure(kind, 503, str(error))

    async def _take(self, request: Request, state: AppState, kind: str, signal: Signal, gzipped: bool) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for part in request.stream():
                    body += part
                    self._waiting_bytes += len(part)
                    if len(body) > MAX_BODY_BYTES:
                        raise TooLarge
                    if self._waiting_bytes > MAX_WAITING_BYTES:
                        raise _Busy
            async with self._turn:
                return await asyncio.to_thread(self._intake.store, state, bytes(body), kind, signal, gzipped=gzipped)
        finally:
            self._waiting_bytes -= len(body)


def _failure(kind: str, status: int, message: str) -> Response:
    # OTLP wants a google.rpc.Status. This has the same field for its message, and needs no further library.
    as_protobuf = ExportTracePartialSuccess(error_message=message).SerializeToString()
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(as_protobuf if kind == PROTOBUF else json.dumps({"message": message}), status, headers, kind)
