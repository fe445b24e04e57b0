"""The results of tau-bench, and the simulations of its successor."""

from tracelake.ingest.dialects.conversation import read_conversation, role_of
from tracelake.ingest.formats.shapes import Object, dig, first_of, label, objects
from tracelake.ingest.messages import finite, scored, spelled
from tracelake.ingest.transcript import Transcript


def read(record: Object) -> Transcript:
    transcript = Transcript()
    for message in objects(first_of(record, "traj", "messages"), "traj"):
        # This is how its tools fail.
        if role_of(message) == "tool" and spelled(message.get("content")).startswith("Error:"):
            message = message | {"is_error": True}
        for said in read_conversation([message]):
            # The simulated user may have tools too, and its calls are not the agent's.
            transcript.agent = "user" if role_of(message) == "user" and said.calls else None
            transcript.add(said)
    transcript.start |= {"task_id": label(record.get("task_id")), "metadata": spelled({"trial": record.get("trial")})}
    transcript.lasted([record.get("start_time"), record.get("end_time")])
    transcript.end |= scored(finite(record.get("reward", dig(record, "reward_info", "reward"))))
    if error := dig(record, "info", "error"):
        transcript.end |= {"status": "failed", "stop_reason": "error", "error": spelled(error)}
    return transcript
