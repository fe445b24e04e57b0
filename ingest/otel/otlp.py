"""OpenTelemetry export requests, as protobuf or as JSON. Spans and log records give the fields of `span.received`."""

import base64
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tracelake.ingest.formats.shapes import Malformed, Object, an_object, dig, objects
from tracelake.ingest.messages import finite, spelled
from tracelake.ingest.otel.logs import as_span

MAX_SPANS = 200_000
_ERROR = 2
_KINDS = "UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER"
_HEX = re.compile(r"(?:[0-9a-fA-F]{16}){1,2}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")


def protobuf_spans(body: bytes) -> Iterator[Object]:
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError as error:
        raise Malformed(f"not an OTLP trace request: {error}") from None
    if sum(len(scope.spans) for each in request.resource_spans for scope in each.scope_spans) > MAX_SPANS:
        raise Malformed(f"more than the limit of {MAX_SPANS} spans")
    for each in request.resource_spans:
        resource = _pairs(each.resource.attributes)
        for scope in each.scope_spans:
            library = scope.scope.name
            for span in scope.spans:
                status, events, links = span.status, span.events, span.links
                # Even an empty list of protobuf's is slow to go through, and most are empty.
                events = [{"name": it.name, "attributes": _pairs(it.attributes)} for it in events] if events else []
                links = [[link.trace_id.hex(), link.span_id.hex()] for link in links] if links else []
                yield {
                    "trace_id": span.trace_id.hex(),
                    "span_id": span.span_id.hex(),
                    "parent_span_id": span.parent_span_id.hex(),
                    "name": span.name,
                    "start_ns": span.start_time_unix_nano,
                    "end_ns": span.end_time_unix_nano,
                    "error": status.message if status.code == _ERROR else None,
                    "attributes": _pairs(span.attributes),
                    "events": events,
                    "resource": resource,
                    "other": {"kind": span.kind, "scope": library, "links": links},
                }


def protobuf_logs(body: bytes) -> Iterator[Object | Malformed]:
    try:
        request = ExportLogsServiceRequest.FromString(body)
    except DecodeError as error:
        raise Malformed(f"not an OTLP logs request: {error}") from None
    for each in request.resource_logs:
        resource = _pairs(each.resource.attributes)
        for scope in each.scope_logs:
            for place, record in enumerate(scope.log_records):
                fields = {
                    "trace_id": record.trace_id.hex(),
                    "span_id": record.span_id.hex(),
                    "name": record.event_name,
                    "time": record.time_unix_nano or record.observed_time_unix_nano,
                    "attributes": _pairs(record.attributes),
                    "body": _value(record.body),
                }
                yield as_span(fields | {"resource": resource, "scope": scope.scope.name}, place)


def json_logs(request: Object) -> Iterator[Object | Malformed]:
    for each in objects(_get(request, "resourceLogs"), "resourceLogs"):
        resource = _json_pairs(dig(each, "resource", "attributes"))
        for scope in objects(_get(each, "scopeLogs"), "scopeLogs"):
            shared = {"resource": resource, "scope": spelled(dig(scope, "scope", "name"))}
            for place, record in enumerate(objects(_get(scope, "logRecords"), "logRecords")):
                try:
                    yield as_span(_json_log(record) | shared, place)
                except Malformed as error:
                    yield error


def _json_log(record: Object) -> Object:
    times = (_integer(_get(record, name) or 0, name) for name in ("timeUnixNano", "observedTimeUnixNano"))
    return {
        "trace_id": _id(_get(record, "traceId")),
        "span_id": _id(_get(record, "spanId")),
        "name": spelled(_get(record, "eventName")),
        "time": next(filter(None, times), 0),
        "attributes": _json_pairs(record.get("attributes")),
        "body": _json_value(record.get("body")),
    }


def json_spans(request: Object) -> Iterator[Object | Malformed]:
    """Files are looser than the standard: ids may be base64 or any text, enums names, and keys in snake case."""
    # Tempo's exports have them in two other places.
    listed = _get(request, "resourceSpans") or request.get("batches") or dig(request, "trace", "resourceSpans")
    for each in objects(listed, "resourceSpans"):
        resource = _json_pairs(dig(each, "resource", "attributes"))
        for scope in objects(_get(each, "scopeSpans") or _get(each, "instrumentationLibrarySpans"), "scopeSpans"):
            for span in objects(scope.get("spans"), "spans"):
                try:
                    yield _json_span(span, spelled(dig(scope, "scope", "name"))) | {"resource": resource}
                except Malformed as error:
                    yield error


def _json_span(span: Object, library: str) -> Object:
    failed = dig(span, "status", "code") in (_ERROR, "2", "STATUS_CODE_ERROR", "ERROR")
    named = spelled(span.get("kind")).removeprefix("SPAN_KIND_")
    kind = next((number for number, name in enumerate(_KINDS) if named in (name, str(number))), 0)
    links = [[_id(_get(each, "traceId")), _id(_get(each, "spanId"))] for each in objects(span.get("links"), "links")]
    return {
        "trace_id": _id(_get(span, "traceId")),
        "span_id": _id(_get(span, "spanId")),
        "parent_span_id": _id(_get(span, "parentSpanId")),
        "name": spelled(span.get("name")),
        "start_ns": _integer(_get(span, "startTimeUnixNano") or 0, "startTimeUnixNano"),
        "end_ns": _integer(_get(span, "endTimeUnixNano") or 0, "endTimeUnixNano"),
        "error": spelled(dig(span, "status", "message")) if failed else None,
        "attributes": _json_pairs(span.get("attributes")),
        "events": [
            {"name": spelled(each.get("name")), "attributes": _json_pairs(each.get("attributes"))}
            for each in objects(span.get("events"), "events")
        ],
        "other": {"kind": kind, "scope": library, "links": links},
    }


def _pairs(pairs: Sequence[Any]) -> Object:
    return {each.key: each.value.string_value or _value(each.value) for each in pairs[:]}


def _value(value: Any) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [*map(_value, value.array_value.values)]
        case "kvlist_value":
            return _pairs(value.kvlist_value.values)
        case "double_value" if not math.isfinite(value.double_value):
            return str(value.double_value)
        case "bytes_value":
            return _text_if_any(value.bytes_value)
    return kind and getattr(value, kind)


def _json_pairs(pairs: object) -> Object:
    if isinstance(pairs, dict):
        return pairs
    return {spelled(each.get("key")): _json_value(each.get("value")) for each in objects(pairs, "attributes")}


def _json_value(wrapped: object) -> Any:
    if not isinstance(wrapped, dict):
        return wrapped
    kind, value = next(((kind, value) for kind, value in wrapped.items() if value is not None), ("", None))
    if kind.startswith("array"):
        return [*map(_json_value, objects(an_object(value, kind).get("values"), "values"))]
    if kind.startswith("kvlist"):
        return _json_pairs(an_object(value, kind).get("values"))
    if kind.startswith("bytes"):
        return _text_if_any(_bytes(value, kind))
    if kind.startswith("double"):
        return spelled(value) if finite(value) is None else finite(value)
    return _integer(value, kind) if kind.startswith("int") else value


def _text_if_any(content: bytes) -> str | bytes:
    """LangSmith sends its messages as bytes."""
    with suppress(UnicodeDecodeError):
        return content.decode()
    return content


def _bytes(value: Any, name: str) -> bytes:
    try:
        return base64.b64decode(f"{value}==", altchars=b"-_")
    except ValueError:
        raise Malformed(f"{name} is not base64") from None


def _integer(value: Any, name: str) -> int:
    try:
        return int(value)
    except (ValueError, TypeError, OverflowError):
        raise Malformed(f"{name} is not an integer") from None


def _id(value: object) -> str:
    if _BASE64.fullmatch(text := spelled(value)):
        return base64.b64decode(text).hex()
    return text.lower() if _HEX.fullmatch(text) else text


def _get(holder: Object, name: str) -> Any:
    return holder[name] if name in holder else holder.get(re.sub("[A-Z]", r"_\g<0>", name).lower())
