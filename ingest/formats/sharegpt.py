"""ShareGPT conversations of `from` and `value`, with the tool turns that LLaMA-Factory adds."""

from itertools import groupby

from tracelake.ingest.formats.openai_chat import calls_of, score_of
from tracelake.ingest.formats.shapes import Malformed, Object, decoded, dig, label, objects
from tracelake.ingest.messages import read_content, scored, spelled, tool_specs
from tracelake.ingest.transcript import Call, Transcript

_ASSISTANTS = "gpt", "assistant", "chatgpt", "bing", "bard", "model"
_RESULTS = "observation", "tool", "function", "function_response"


def read(record: Object) -> Transcript:
    transcript = Transcript()
    transcript.start |= {"tools": tool_specs(decoded(record.get("tools"))), "task_id": label(record.get("id"))}
    if record.get("system"):
        transcript.message("system", spelled(record["system"]))
    if not (turns := objects(decoded(record.get("conversations", record.get("messages"))), "conversations")):
        raise Malformed("conversations is empty")
    # A preference pair keeps its last reply apart.
    chosen = record.get("chosen")
    last = {"from": "gpt", "value": chosen} if isinstance(chosen, str) else chosen
    if isinstance(last, dict) and _speaker(last) in _ASSISTANTS:
        turns = [*turns, last]
    for speaker, run in groupby(turns, _speaker):
        if speaker == "function_call":
            # Calls with no result between them were made together.
            made = [_calls(_value(turn)) for turn in run]
            transcript.turn("", [call for calls, _ in made for call in calls], "".join(thought for _, thought in made))
        else:
            for turn in run:
                _add_turn(transcript, speaker, turn)
    transcript.end |= scored(score_of(record))
    return transcript


def _speaker(turn: Object) -> str:
    if not isinstance(speaker := turn.get("from", turn.get("role")), str):
        raise Malformed("a turn has no `from`")
    return speaker.lower()


def _value(turn: Object) -> object:
    return turn.get("value", turn.get("content"))


def _add_turn(transcript: Transcript, speaker: str, turn: Object) -> None:
    if speaker in _ASSISTANTS:
        transcript.turn(read_content(_value(turn))[0], calls_of(turn))
    elif speaker in _RESULTS:
        transcript.result(spelled(_value(turn)), label(turn.get("tool_call_id")))
    else:
        transcript.message("system" if speaker == "system" else "user", read_content(_value(turn))[0])


def _calls(value: object) -> tuple[list[Call], str]:
    """With the reasoning before them."""
    reasoning = ""
    if isinstance(value, str):
        if value.lstrip().startswith("<think>") and "</think>" in value:
            reasoning, _, value = value.lstrip().removeprefix("<think>").partition("</think>")
        value = value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    found = decoded(value)
    calls = [
        Call(spelled(each["name"]), each.get("arguments"))
        if dig(each, "name")
        else Call("", each, malformed="not a JSON object with a name")
        for each in (found if isinstance(found, list) else [found])
    ]
    return calls, reasoning.strip()
