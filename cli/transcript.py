"""An episode, laid out for a person to read."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tracelake.cli.printing import say

if TYPE_CHECKING:
    from tracelake.stream.episode_record import EpisodeRecord

_MAX_SHOWN_CHARS = 4000


def print_transcript(record: "EpisodeRecord") -> None:
    started, ended = record.started, record.ended
    policy = record.first.versions.policy
    about = [started.environment, started.task_id, policy and f"policy {policy}", started.model, started.source_file]
    about += [f"agent {started.agent.name}"] if started.agent else []
    _block(record.id, ", ".join(filter(None, about)) or started.source)
    say()
    for message in started.messages:
        _block(message.role if message.role.isalpha() else "message", message.content)
    for number, (turn, steps) in enumerate(record.turns_with_steps(), 1):
        say(f"\nturn {number}")
        _block("  agent", turn.action.agent)
        for prompt in record.prompted(turn):
            _block(f"  given as {prompt.role}", prompt.content)
        _block("  reasoning", turn.action.reasoning)
        _block("  text", turn.action.text)
        for call in record.own_calls(turn):
            _block("  own tool", f"{call.tool} {call.arguments}")
        for step in steps:
            _block(f"  step {step.number}", f"{step.call.tool} {step.call.arguments}")
            _block("    gate", f"{step.ruling.decision} ({step.ruling.reason})" if step.ruling else None)
            _block("    result", step.observation)
        for told in (each for each in turn.observations if each.step is None):
            _block("  told", told.text)
        _block("  context compacted", turn.compaction.note if turn.compaction else None)
    for refusal in record.refusals:
        _block("the gateway refused", refusal.reason)
    if record.exit:
        _block("the agent stopped", record.exit.error)
        _block("the agent printed", record.exit.output)
    say("\nnot verified" if not record.verdict else "\nits own scores" if record.is_foreign else "\nverifier")
    for check in record.verdict.checks if record.verdict else ():
        _block(f"  {'passed' if check.passed else 'FAILED'}", f"{check.name} {check.detail}".strip())
    say(f"\n{ended.status} ({ended.stop_reason})")
    _block("  error", ended.error)
    parts = ended.model_dump(include={"authorized", "contained", "task_score", "evidence_score", "reward"})
    say("  " + ", ".join(f"{name} {'none' if value is None else f'{value:g}'}" for name, value in parts.items()))


def print_opinion(label: str, opinion: Mapping[str, Any]) -> None:
    grade = f", grade {opinion['grade']} of 5" if opinion["grade"] else ""
    _block(label, f"model-labelled by {opinion['judge']}{grade}\n{opinion['text']}")


def print_annotation(label: str, annotation: Mapping[str, Any]) -> None:
    value = annotation["text"] or f"{annotation['value']:g}"
    by = "model-labelled by" if annotation["judge_version"] else "by"
    steps = f", citing steps {', '.join(map(str, annotation['cited_steps']))}" if annotation["cited_steps"] else ""
    said = f"{annotation['name']} = {value}, {by} {annotation['author']}{steps}"
    _block(label, "\n".join(filter(None, (said, annotation["comment"]))))


def _block(label: str, text: str | None) -> None:
    """Later lines are indented past the label, so that no text can pose as a line of the transcript."""
    if text:
        more, half = len(text) - _MAX_SHOWN_CHARS, _MAX_SHOWN_CHARS // 2
        text = f"{text[:half]}\n[{more} more characters; --json has them]\n{text[-half:]}" if more > 0 else text
        say(f"{label}: {textwrap.indent(text, ' ' * (len(label) + 2)).lstrip(' ')}")
