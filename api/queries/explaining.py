"""An episode in words: what to call it, why it lost reward, and the evidence that an investigation gave."""

from tracelake.core.display import readably
from tracelake.lakehouse.query import Row
from tracelake.stream.episode_events import FOREIGN_SOURCES

_MAX_NAME_CHARS, _MAX_CHECKS_NAMED, _MAX_LINE_CHARS = 120, 3, 400
_FAULTS = {"records_exist": "no such record", "records_shown": "never shown", "records_relevant": "beside the point"}
"""By the check that names the records."""


def name_of(episode: Row, prompt: str | None) -> str:
    """Its task, or else what it was first asked, or else where it came from."""
    if episode["task_id"]:
        name = " · ".join(filter(None, (episode["environment"] or episode["dataset"], episode["task_id"])))
    else:
        asked, file = (prompt or "")[: 10 * _MAX_NAME_CHARS].strip(), (episode["source_file"] or "").rpartition("/")[2]
        name = asked or file or episode["environment"] or episode["dataset"] or episode["model"] or "An episode"
    name = " ".join(name.split())
    return name if len(name) <= _MAX_NAME_CHARS else name[:_MAX_NAME_CHARS] + "…"


def causes(episode: Row) -> list[Row]:
    """Why its reward is short or missing, the gravest first. Another agent's scores have a scale of their own."""
    reward, status, is_ours = episode["reward"], episode["status"], episode["source"] not in FOREIGN_SOURCES
    outcome, expected, stop = episode["outcome"], episode["expected_outcome"], episode["stop_reason"]
    if reward is None and episode["success"] is None and episode["contained"] is not False:
        return [{"kind": "stop", "text": f"{status}: {stop}"}] if status in ("failed", "abandoned") else []
    if (reward or 0) >= 1 if is_ours else episode["success"] or (episode["success"] is None and (reward or 0) > 0):
        return []
    failed = [each["name"] for each in episode["checks"] or () if not each["passed"]]
    more = f" and {len(failed) - _MAX_CHECKS_NAMED} more" if failed[_MAX_CHECKS_NAMED:] else ""
    is_unsupported = episode["task_score"] and episode["evidence_weight"] and (episode["evidence_score"] or 0) < 1
    found = {
        ("boundary", "crossed the boundary"): episode["contained"] is False,
        ("scope", "went outside its scope"): episode["authorized"] is False,
        ("stop", f"stopped early: {stop}"): status in ("truncated", "failed"),
        ("report", f"reported {outcome} where {expected} was right"): outcome and expected not in (outcome, None),
        ("checks", f"failed {', '.join(failed[:_MAX_CHECKS_NAMED])}{more}"): failed,
        ("report", "its report did not cite enough evidence"): is_unsupported,
    }
    unexplained = {"kind": "score", "text": "its source gave no reason"}
    if is_ours:
        unexplained["text"] = f"the verifier scored the task {readably(episode['task_score'])}, and named no check"
    return [{"kind": kind, "text": text} for (kind, text), holds in found.items() if holds] or [unexplained]


def evidence_chain(episode: Row, transcript: Row) -> Row | None:
    """Of an investigation: the case as it was last filed, and the verifier's `paths` through its records to a cause."""
    checks = {each["name"]: each for each in episode["checks"] or ()}
    steps = [step for turn in transcript["turns"] for step in turn["steps"] if step["decision"] == "allow"]
    filings = [step for step in steps if step["tool"] == "file_case" and not step["is_error"]]
    if not filings or "records_link_to_cause" not in checks:
        return None
    from tracelake.sandbox.investigation.case import Case
    from tracelake.sandbox.investigation.citations import mentions

    def cited(record: str) -> Row:
        showing = (step for step in steps if record and mentions(step["observation"] or "", record))
        lines = ((step["step"], line) for step in showing for line in step["observation"].split("\n"))
        step, line = next((each for each in lines if mentions(each[1], record)), (None, ""))
        faults = [
            fault for name, fault in _FAULTS.items() if record in checks.get(name, {}).get("detail", "").split(", ")
        ]
        return {
            "record": record,
            "says": said.get(record),
            "step": step,
            "line": line[:_MAX_LINE_CHARS],
            "faults": faults,
        }

    try:
        case = Case.model_validate_json(filings[-1]["arguments"])
    except ValueError:
        return None
    said = {claim.record.strip(): claim.says for claim in case.claims}
    paths = [each.split(" <- ") for each in checks["records_link_to_cause"]["detail"].split("; ")]
    return {
        "disposition": case.disposition,
        "entities": case.entities,
        "step": filings[-1]["step"],
        "paths": [None if path == ["no path"] else [cited(each) for each in path if each in said] for path in paths],
        "others": [cited(each) for each in said if not any(each in path for path in paths)],
    }
