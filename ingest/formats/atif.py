"""Harbor's Agent Trajectory Interchange Format, up to version 1.8."""

from pydantic_core import from_json

from tracelake.ingest.dialects.conversation import read_message
from tracelake.ingest.dialects.parts import Unread, text_of
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats import provenance
from tracelake.ingest.formats.openai_chat import call_id, tool_definitions
from tracelake.ingest.formats.shapes import Malformed, Object, an_object, dig, is_set, label, moment, objects
from tracelake.ingest.messages import finite, scored, spelled, tool_specs
from tracelake.ingest.transcript import Call, Transcript
from tracelake.stream.episode_events import ToolCall
from tracelake.stream.episode_record import EpisodeRecord, Step, Turn


def read(record: Object) -> Transcript:
    transcript, steps = Transcript(), objects(record.get("steps"), "steps")
    if not steps:
        raise Malformed("steps is empty")
    named = {"agent": dig(record, "agent", "name"), "session": record.get("session_id")}
    transcript.start |= {
        "model": label(dig(record, "agent", "model_name")),
        "tools": tool_specs(dig(record, "agent", "tool_definitions")),
        "metadata": spelled({name: value for name, value in named.items() if value}),
        "session": label(record.get("session_id")),
    }
    _add_trajectory(transcript, record, None)
    rewards = map(finite, (dig(record, "extra", "reward"), dig(record, "final_metrics", "extra", "reward")))
    transcript.end |= scored(next((each for each in rewards if each is not None), None))
    transcript.lasted(each.get("timestamp") for each in steps)
    provenance.take_up(record, transcript)
    return transcript


def _add_trajectory(transcript: Transcript, trajectory: Object, agent: str | None) -> None:
    """An embedded sub-agent's turns follow the step that refers to it, or else come last."""
    embedded = objects(trajectory.get("subagent_trajectories"), "subagent_trajectories")
    waiting = dict(enumerate(embedded))
    places = {label(each.get("trajectory_id")): place for place, each in waiting.items() if each.get("trajectory_id")}

    def add_sub_agent(place: int) -> None:
        if (found := waiting.pop(place, None)) is not None:
            _add_trajectory(transcript, found, label(dig(found, "agent", "name")) or "sub-agent")

    for step in objects(trajectory.get("steps"), "steps"):
        transcript.agent = agent or label(dig(step, "extra", "sub_agent"))
        transcript.agent = transcript.agent or ("sidechain" if dig(step, "extra", "is_sidechain") else None)
        results = objects(an_object(step.get("observation"), "observation").get("results"), "observation.results")
        _add_step(transcript, step, results)
        for result in results:
            for reference in objects(result.get("subagent_trajectory_ref"), "subagent_trajectory_ref"):
                add_sub_agent(places.get(label(reference.get("trajectory_id")), -1))
    for place in list(waiting):
        add_sub_agent(place)


def _add_step(transcript: Transcript, step: Object, results: list[Object]) -> None:
    said = read_message({"role": "user", "content": step.get("message")})
    text, calls = said.text, [*map(_call, objects(step.get("tool_calls"), "tool_calls"))]
    transcript.unread += [each.name for each in said.parts if isinstance(each, Unread)]
    if step.get("source") == "agent" or calls:
        facts = read_usage(dig(step, "metrics", "extra")) | read_usage(step.get("metrics"))
        facts |= {"model": label(step.get("model_name")), "started_at": moment(step.get("timestamp"))}
        facts["imitate"] = not step.get("is_copied_context") and dig(step, "extra", "imitate") is not False
        transcript.turn(text, calls, label(step.get("reasoning_content")) or said.reasoning, **facts)
    elif step.get("source") in ("system", "user"):
        transcript.message(step["source"], text)
    else:
        raise Malformed(f"step {spelled(step.get('step_id'))[:20]}: source is not system, user or agent")
    for result in (each for each in results if each.get("content") is not None or _failed(each)):
        content = text_of(result.get("content") or dig(result, "extra", "error"))
        source, failed = label(result.get("source_call_id")), _failed(result)
        if calls:
            # One result for several calls is what the last of them left on the screen.
            last = transcript.steps if source is None and len(results) < len(calls) else None
            transcript.result(content, source, is_error=failed, step=last)
        else:
            transcript.message("tool", content)


def _failed(result: Object) -> bool:
    """The format has no field for it. These are where Harbor's converters put it."""
    said = any(is_set(dig(result, "extra", name)) for name in ("is_error", "tool_result_is_error", "error"))
    return said or dig(result, "extra", "success") is False


def _call(call: Object) -> Call:
    arguments = dig(call, "extra", "raw_arguments") or call.get("arguments")
    return Call(spelled(call.get("function_name")), arguments, label(call.get("tool_call_id")))


def write(record: EpisodeRecord, row: Object) -> Object:
    started = record.started
    steps = [_message(each.role, each.content) for each in started.messages]
    branches = record.branches()
    for number, (turn, calls) in enumerate(record.turns_with_steps(), 1):
        steps += [_message(each.role, each.content) for each in record.prompted(turn)]
        ids = branches.ids_through(number) if turn.action.tokens else []
        steps.append(_agent_step(turn, calls, record.own_calls(turn), ids))
        steps += [_message(each.role, each.text) for each in turn.observations if each.step is None]
    policy = record.first.versions.policy
    agent = {"name": started.source if record.is_foreign else "tracelake", "version": policy or "unknown"}
    return _present(
        schema_version="ATIF-v1.8",
        session_id=record.id,
        trajectory_id=record.id,
        agent=_present(**agent, model_name=started.model, tool_definitions=tool_definitions(record) or None),
        steps=[{"step_id": place} | each for place, each in enumerate(steps or [_message("system", "")], 1)],
        extra=provenance.describe(row),
    )


def _agent_step(turn: Turn, steps: list[Step], own_calls: list[ToolCall], ids: list[int]) -> Object:
    """`ids` are those of the turn's whole prompt and its completion."""
    action = turn.action
    metrics = _present(prompt_tokens=action.prompt_tokens, completion_tokens=action.completion_tokens)
    metrics |= _present(cached_tokens=action.cached_tokens, cost_usd=action.cost)
    if tokens := action.tokens:
        prompt = ids[: len(ids) - len(tokens.completion_ids)]
        metrics |= {"prompt_token_ids": prompt, "completion_token_ids": tokens.completion_ids}
        metrics["logprobs"] = tokens.logprobs
    results = [
        _present(source_call_id=call_id(step), content=each.text, extra={"is_error": True} if each.is_error else None)
        for step in steps
        for each in step.results
    ]
    extra = _present(sub_agent=action.agent, own_calls=[each.model_dump() for each in own_calls] or None)
    extra |= {} if action.imitate else {"imitate": False}
    return _present(
        source="agent",
        timestamp=action.started_at and action.started_at.isoformat(),
        model_name=action.model,
        message=action.text,
        reasoning_content=action.reasoning,
        tool_calls=[*map(_tool_call, steps)] or None,
        observation={"results": results} if results else None,
        metrics=metrics or None,
        extra=extra or None,
    )


def _tool_call(step: Step) -> Object:
    extra = {"decision": step.ruling.decision, "reason": step.ruling.reason} if step.ruling else {}
    try:
        arguments = an_object(from_json(step.call.arguments, allow_inf_nan=False), "arguments")
    except ValueError:
        arguments, extra["raw_arguments"] = {}, step.call.arguments
    return _present(tool_call_id=call_id(step), function_name=step.call.tool, arguments=arguments, extra=extra or None)


def _message(role: str | None, text: str) -> Object:
    return {"source": {"system": "system", "assistant": "agent"}.get(role or "", "user"), "message": text}


def _present(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value is not None}
