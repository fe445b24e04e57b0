"""Messages that are sent as OTLP logs. A record is stored as a span is, and read as an event of its span."""

from collections import defaultdict
from collections.abc import Iterable

from tracelake.ingest.formats.shapes import Malformed, Object
from tracelake.ingest.messages import spelled
from tracelake.ingest.otel.attributes import structure
from tracelake.stream.episode_events import SpanReceived


class OtherLog(Malformed):
    """A log record that holds no message of a traced call."""


def as_span(record: Object, place: int) -> Object | Malformed:
    """`place` is its number in the request, which orders records that have one time."""
    named, body = record["attributes"], structure(record["body"])
    name = record["name"] or spelled(named.get("event.name"))
    if not name.startswith("gen_ai.") and not any(each.startswith("gen_ai.") for each in named):
        return OtherLog("a log record is not one of GenAI's events")
    if not record["trace_id"].strip("0") or not record["span_id"].strip("0"):
        return OtherLog("a log record names no span")
    said = body if isinstance(body, dict) else {} if body is None else {"content": record["body"]}
    return {
        **{key: record[key] for key in ("trace_id", "span_id", "resource")},
        **{"parent_span_id": "", "name": name, "start_ns": record["time"], "end_ns": record["time"], "error": None},
        "attributes": {},
        "events": [{"name": name, "attributes": named | said}],
        "other": {"scope": record["scope"], "log": place},
    }


def with_logs(received: Iterable[SpanReceived]) -> dict[str, SpanReceived]:
    """By id. Of spans that share one, the last to arrive counts."""
    spans: dict[str, SpanReceived] = {}
    logs: dict[str, dict[object, SpanReceived]] = defaultdict(dict)
    for each in received:
        if "log" in each.other:
            # A collector may send a record again in another batch.
            logs[each.span_id].setdefault((each.start_ns, each.model_dump_json(include={"events"})), each)
        else:
            spans[each.span_id] = each
    for span_id, found in logs.items():
        records = sorted(found.values(), key=lambda each: (each.start_ns, each.other["log"]))
        span = spans.get(span_id) or _awaited(records[0])
        spans[span_id] = span.model_copy(
            update={"events": (*span.events, *(event for each in records for event in each.events))}
        )
    return spans


def _awaited(record: SpanReceived) -> SpanReceived:
    """It stands in until the span comes."""
    kind = {} if record.name == "gen_ai.evaluation.result" else {"gen_ai.operation.name": "chat"}
    return record.model_copy(update={"parent_span_id": "unknown", "attributes": kind, "events": ()})
