"""What an OTLP request does, whichever server takes it."""

import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterable
from typing import Literal

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)

from tracelake.ingest.formats.shapes import Malformed, Object
from tracelake.ingest.json_stream import parse
from tracelake.ingest.otel import otlp
from tracelake.ingest.otel.spans import SpanSealer, signed_records
from tracelake.stream.home import Home

PROTOBUF, JSON = "application/x-protobuf", "application/json"
Signal = Literal["traces", "logs"]
MAX_BODY_BYTES = 32 * 2**20


class TooLarge(Malformed):
    def __init__(self) -> None:
        super().__init__(f"the request is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB; send smaller batches")


def receive(
    home: Home,
    body: bytes,
    content_type: str,
    *,
    gzipped: bool,
    purged: Collection[str] = (),
    signal: Signal = "traces",
) -> bytes:
    """The reply. It returns only once the spans that it does not reject are durable."""
    body = _gunzipped(body) if gzipped else body
    read = otlp.protobuf_spans if signal == "traces" else otlp.protobuf_logs
    spans: Iterable[Object | Malformed] = read(body) if content_type == PROTOBUF else _from_json(body, signal)
    sealer, sealed = SpanSealer(home, purged), []
    rejected, cause = 0, ""
    for span in spans:
        try:
            if isinstance(span, Malformed):
                raise span
            sealed.append(sealer.seal(span))
        except ValueError as error:
            rejected, cause = rejected + 1, cause or str(error)
        if len(sealed) + rejected > otlp.MAX_SPANS:
            raise Malformed(f"more than the limit of {otlp.MAX_SPANS} spans")
    if sealed:
        home.log.append(signed_records(home, sealed))
    return _reply(content_type, signal, rejected, cause)


def _reply(content_type: str, signal: Signal, rejected: int, cause: str) -> bytes:
    if content_type == JSON:
        said = {"rejectedSpans" if signal == "traces" else "rejectedLogRecords": str(rejected), "errorMessage": cause}
        return json.dumps({"partialSuccess": said} if rejected else {}).encode()
    # The reply for logs has the same fields, under other names.
    partial = ExportTracePartialSuccess(rejected_spans=rejected, error_message=cause) if rejected else None
    return bytes(ExportTraceServiceResponse(partial_success=partial).SerializeToString())


def _from_json(body: bytes, signal: Signal) -> Iterable[Object | Malformed]:
    request, kind = parse(body), "spans" if signal == "traces" else "logs"
    names = f"resource{kind.title()}", f"resource_{kind}"
    if not isinstance(request, dict) or (request and request.keys().isdisjoint(names)):
        raise Malformed(f"not an OTLP request for {signal}: {names[0]} is missing")
    return otlp.json_spans(request) if signal == "traces" else otlp.json_logs(request)


def _gunzipped(body: bytes) -> bytes:
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Malformed(f"not gzip: {error}") from None
    if len(content) > MAX_BODY_BYTES:
        raise TooLarge
    return content
