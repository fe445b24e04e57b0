"""ShareGPT conversations of `from` and `value`, with the tool turns of LLaMA-Factory or the tags of Hermes."""

from tracelake.ingest.dialects.conversation import read_conversation
from tracelake.ingest.dialects.envelopes import system_of
from tracelake.ingest.formats.openai_chat import transcript_of
from tracelake.ingest.formats.shapes import Malformed, Object, decoded, first_of, label, objects
from tracelake.ingest.transcript import Transcript


def read(record: Object) -> Transcript:
    if not (turns := objects(decoded(first_of(record, "conversations", "messages")), "conversations")):
        raise Malformed("conversations is empty")
    if not all(isinstance(first_of(turn, "from", "role"), str) for turn in turns):
        raise Malformed("a turn has no `from`")
    conversation = read_conversation([*system_of(record), *turns], has_tags=True)
    # A preference pair keeps its last reply apart.
    chosen = record.get("chosen")
    last = {"from": "gpt", "value": chosen} if isinstance(chosen, str) else chosen
    if isinstance(last, dict) and first_of(last, "from", "role") != "function_call":
        conversation += read_conversation([last])
    taken = {"conversations" if record.get("conversations") else "messages", "chosen" if isinstance(last, dict) else ""}
    transcript = transcript_of(record, conversation, taken)
    transcript.start["task_id"] = label(record.get("id")) or transcript.start["task_id"]
    return transcript
