"""SWE-agent's `.traj` files."""

import re

from tracelake.ingest.dialects.conversation import calls_of, read_message, role_of
from tracelake.ingest.dialects.parts import text_of
from tracelake.ingest.formats.openai_chat import score_of
from tracelake.ingest.formats.shapes import Object, decoded, dig, label, objects
from tracelake.ingest.messages import finite, scored, spelled
from tracelake.ingest.transcript import Call, Transcript

_OUT_OF_BUDGET = re.compile(
    "exit_(cost|context|total_execution_time|command_timeout|forfeit)|early_exit|(Limits|Time|ContextWindow)Exceeded"
    "|UserInterruption"
)


def read(record: Object) -> Transcript:
    transcript = Transcript()
    history = [each for each in objects(record.get("history"), "history") if not each.get("is_demo")]
    for message in history:
        if role_of(message) == "assistant":
            break
        transcript.add(read_message({"role": role_of(message) or "user", "content": text_of(message.get("content"))}))
    # A step holds its action as a command line. Only the history has the function call that it was made from.
    functions = {spelled(each.get("action")): calls_of(each) for each in history if each.get("tool_calls")}
    for step in objects(record.get("trajectory"), "trajectory"):
        action = spelled(step.get("action"))
        calls = (functions.get(action) or [Call("bash", {"command": action})])[:1] if action.strip() else []
        transcript.turn(spelled(step.get("thought") or (None if calls else step.get("response"))), calls)
        if step.get("observation") is not None and (calls or step["observation"]):
            transcript.result(spelled(step["observation"]), seconds=finite(step.get("execution_time")))
    config = decoded(record.get("replay_config"))
    transcript.start["model"] = label(dig(config, "agent", "model", "name"))
    transcript.start["task_id"] = label(record.get("instance_id") or dig(config, "problem_statement", "id"))
    transcript.end |= ending(record)
    return transcript


def ending(record: Object) -> Object:
    """An exit status says how a run ended, and nothing of how well."""
    reason = label(dig(record, "info", "exit_status"))
    if reason is None or _OUT_OF_BUDGET.search(reason):
        status = "truncated"
    else:
        status = "completed" if reason.lower().startswith(("submitted", "exit_command")) else "failed"
    return {"status": status, "stop_reason": reason or "unknown"} | scored(score_of(record))
