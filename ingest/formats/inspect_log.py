"""Inspect's logs. A record is one sample, with the log's `eval` beside it."""

from typing import Any

from tracelake.ingest.dialects.conversation import finish_reason, read_message
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats.provenance import tags_of
from tracelake.ingest.formats.shapes import Malformed, Object, an_object, dig, label, moment, objects, timing
from tracelake.ingest.messages import finite, scored, spelled, tool_specs
from tracelake.ingest.transcript import Transcript
from tracelake.stream.episode_events import Check

_LETTERS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_MAX_RESOLVED_CHARS = 256 * 2**20


def with_sample(spec: Any, sample: object) -> Object:
    """The list of all samples' ids is left out, or the records together would grow with its square."""
    if isinstance(dataset := dig(spec, "dataset"), dict):
        spec = spec | {"dataset": {name: value for name, value in dataset.items() if name != "sample_ids"}}
    return {"eval": spec, "sample": sample}


def identity(record: Object) -> object:
    """A retry copies its finished samples into a new log, and a conversion spells them anew. Both keep the uuid."""
    if not (uuid := dig(record, "sample", "uuid")):
        return record
    scores = an_object(dig(record, "sample", "scores"), "scores")
    return uuid, {name: dig(score, "value") for name, score in scores.items()}, bool(dig(record, "sample", "error"))


def read(record: Object) -> Transcript:
    transcript, sample = Transcript(), an_object(record["sample"], "the sample")
    if "id" not in sample:
        raise Malformed("the sample has no id")
    resolve = _Attachments(an_object(sample.get("attachments"), "attachments"))
    events = objects(sample.get("events") or dig(sample, "transcript", "events"), "events")
    calls = [each for each in events if each.get("event") == "model"]
    facts = {label(dig(choice, "message", "id")): _facts(each, choice) for each in calls for choice in _choices(each)}
    transcript.timings = {spelled(each.get("id")): _timing(each) for each in events if each.get("event") == "tool"}
    messages = objects(sample.get("messages"), "messages")
    if not messages:
        given = sample.get("input")
        messages = objects(given, "input") if isinstance(given, list) else [{"role": "user", "content": given}]
    # In older logs a message has no id, and the calls of the model that gave the replies come first.
    in_order = (_facts(each, choice) for each in calls for choice in _choices(each)[:1])
    for message in resolve(messages):
        said = read_message({"role": "user"} | message)
        if said.role == "assistant" and message.get("source") != "input":
            said.facts |= facts.get(label(message["id"]), {}) if message.get("id") else next(in_order, {})
        transcript.add(said)
    task, ids = label(dig(record, "eval", "task")), {"epoch": sample.get("epoch"), "run": dig(record, "eval", "run_id")}
    about = sample.get("metadata")
    transcript.start |= {
        "environment": task,
        "task_id": label(sample["id"]),
        "group_id": f"{spelled(ids['run'])}/{task}/{label(sample['id']) or ''}",
        "model": label(dig(record, "eval", "model")),
        "tools": tool_specs(resolve(calls[0].get("tools"))) if calls else (),
        "metadata": spelled(ids | {"target": sample.get("target")} | ({"sample": about} if about else {})),
        "tags": tags_of(dig(record, "eval", "tags")),
    }
    times = [sample.get("started_at"), sample.get("completed_at")]
    if not all(times):
        times += (each.get(name) for each in events for name in ("timestamp", "completed"))
    transcript.lasted(times if any(times) else [dig(record, "eval", "created")])
    _add_ending(transcript, sample)
    return transcript


def _choices(call: Object) -> list[Object]:
    return objects(dig(call, "output", "choices"), "choices")


def _facts(call: Object, choice: Object) -> Object:
    named = {"model": label(call.get("model")), "finish_reason": finish_reason(choice.get("stop_reason"))}
    return read_usage(dig(call, "output", "usage")) | _timing(call) | named


def _timing(event: Object) -> Object:
    return timing(moment(event.get("timestamp")), moment(event.get("completed")))


def _add_ending(transcript: Transcript, sample: Object) -> None:
    """The first scorer gives the reward, and each is a check."""
    scores = an_object(sample.get("scores"), "scores") or ({"score": sample["score"]} if sample.get("score") else {})
    values = {name: dig(score, "value") for name, score in scores.items()}
    transcript.checks += [
        Check(name=name, passed=_number(each) == 1, detail=spelled(each)) for name, each in values.items()
    ]
    if invalidation := sample.get("invalidation"):
        transcript.end |= {
            "status": "failed",
            "stop_reason": "invalidated",
            "error": label(dig(invalidation, "reason")),
        }
        return
    transcript.end |= scored(_number(next(iter(values.values()), None)))
    if error := sample.get("error"):
        transcript.end |= {"status": "failed", "stop_reason": "error", "error": spelled(dig(error, "message") or error)}
    elif limit := sample.get("limit"):
        transcript.end |= {"status": "truncated", "stop_reason": f"{spelled(dig(limit, 'type'))}_limit"}


def _number(value: object) -> float | None:
    """As Inspect reads a score, except that one with no number stays without, where Inspect takes 0."""
    return _LETTERS.get(value, _WORDS.get(value.lower(), finite(value))) if isinstance(value, str) else finite(value)


class _Attachments:
    def __init__(self, texts: Object) -> None:
        self._texts, self._chars = texts, 0

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(self, value)]
        if isinstance(value, str) and value.startswith(("attachment://", "tc://")):
            value = spelled(self._texts.get(value.partition("://")[2], value))
            self._chars += len(value)
            if self._chars > _MAX_RESOLVED_CHARS:
                raise Malformed(f"its attachments expand past the limit of {_MAX_RESOLVED_CHARS // 2**20} MiB")
        return value
