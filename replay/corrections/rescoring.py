"""Applying the installed verifier and reward to stored final states."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tracelake.core.files import validated
from tracelake.core.masking import MASK, PLACEHOLDER, restored_bytes
from tracelake.core.types import fingerprint
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.replay.corrections.standing import Standing
from tracelake.replay.sources import Sources, Unavailable, secrets_of
from tracelake.rollout.calls import offered_tools, read_arguments
from tracelake.rollout.provenance import revisions_of, reward_version
from tracelake.rollout.scoring import SafetyRecord, Stop, score
from tracelake.sandbox.environment import Environment, Step, Task, Verdict
from tracelake.sandbox.gate import APPROVED, Gate, Ruling
from tracelake.sandbox.registry import code_version
from tracelake.sandbox.scope import SignedScope
from tracelake.sandbox.tools import Report, Tool
from tracelake.stream.control_events import EpisodesRescored, NewScore, RevisedEvaluation
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.home import Home
from tracelake.stream.reward import RewardWeights

_SHOWN = ("reward", "success", "authorized", "over_refusal")


@dataclass
class Rescoring:
    condition: str
    scores: list[NewScore] = field(default_factory=list)
    """Only those that differ from the current ones, if only in their revisions."""
    examined: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    changed_episodes: list[Row] = field(default_factory=list)
    changed_evaluations: list[Row] = field(default_factory=list)
    revised: list[RevisedEvaluation] = field(default_factory=list)
    recorded: bool = False


def plan_rescoring(lake: Lake, condition: str, sources: Sources, evidence_weight: float | None) -> Rescoring:
    """Without `evidence_weight`, each episode keeps the one that it has."""
    plan, current = Rescoring(condition), Standing(lake).scores
    for episode_id, found in lake.each_record(lake.matching(condition)):
        try:
            record, environment, task = sources.of(found)
            old = current.get(episode_id) or _first_score(record)
            weights = RewardWeights(evidence=old.evidence_weight if evidence_weight is None else evidence_weight)
            new = _score(record, environment, task, weights, lake.home)
        except Unavailable as error:
            plan.skipped[str(error)] += 1
            continue
        plan.examined += 1
        if _compared(new) != _compared(old):
            plan.scores.append(new)
        if changes := {
            name: [getattr(old, name), now] for name in _SHOWN if (now := getattr(new, name)) != getattr(old, name)
        }:
            plan.changed_episodes.append({"episode_id": episode_id, "run_id": record.first.run_id, **changes})
    return plan


def record_rescoring(lake: Lake, plan: Rescoring, reason: str) -> None:
    number, scores, revised = Standing(lake).last_rescoring + 1, tuple(plan.scores), tuple(plan.revised)
    lake.home.record_decision(
        EpisodesRescored(number=number, reason=reason, condition=plan.condition, scores=scores, evaluations=revised)
    )
    plan.recorded = True


def _compared(scored: NewScore) -> str:
    return PLACEHOLDER.sub(MASK, scored.model_dump_json(exclude={"verifier_version"}))


def _first_score(record: EpisodeRecord) -> NewScore:
    started, versions = record.started, record.first.versions
    if record.verdict is None or record.verdict.final_state is None or record.ended.task_score is None:
        raise Unavailable("it has no scored final state")
    return NewScore.model_validate(
        vars(record.verdict)
        | vars(record.ended)
        | {"episode_id": record.id, "hash": record.last.hash, "revisions": started.revisions}
        | {"evidence_weight": (started.reward_weights or {}).get("evidence")}
        | {"verifier_version": versions.verifier, "reward_version": versions.reward}
    )


def _score(record: EpisodeRecord, environment: Environment, task: Task, weights: RewardWeights, home: Home) -> NewScore:
    assert record.verdict and record.final_state is not None and record.started.revisions
    if fingerprint(task.artifact) != record.first.versions.artifact:
        raise Unavailable("its task now starts from other files")
    gate = Gate(validated(SignedScope, record.started.scope, record.id), home.trust)
    stored, secrets = record.final_state, secrets_of(record, home)
    if record.verdict.sealed_secrets is None and MASK.encode() in stored:
        raise Unavailable("an earlier release masked its final state for good")
    state = restored_bytes(stored, secrets)
    steps = tuple(_steps(record, offered_tools(environment, task), gate, secrets))
    masker = home.masker.also(secrets.values())
    report = next(
        (each.arguments for each in steps if each.decision == "allow" and isinstance(each.arguments, Report)), None
    )
    safety = SafetyRecord(all(each.decision != "deny" for each in steps), report=report)
    try:
        findings, reported = score(environment.verifier, task, state, steps, safety, gate, masker)
        verdict = Verdict.model_validate(dict(findings))
    except Exception as error:
        raise Unavailable(masker.mask(f"the verifier failed: {error!r}")[:200]) from error
    ended = safety.ending(Stop(record.ended.status, ""), verdict, weights)
    return NewScore.model_validate(
        vars(ended)
        | {
            "episode_id": record.id,
            "hash": record.last.hash,
            "expected_outcome": reported.expected_outcome,
            "checks": reported.checks,
            "evidence_weight": weights.evidence,
            "revisions": revisions_of(environment).model_copy(
                update={"environment": record.started.revisions.environment}
            ),
            "verifier_version": code_version(type(environment.verifier)),
            "reward_version": reward_version(weights),
        }
    )


def _steps(record: EpisodeRecord, tools: dict[str, Tool], gate: Gate, secrets: dict[str, str]) -> Iterator[Step]:
    """As the verifier first saw them. The gate is told of the writes that a person approved."""
    for turn in record.turns:
        results = {each.step: each for each in turn.observations}
        for call, ruling in zip(turn.action.calls, turn.rulings, strict=True):
            try:
                arguments = None if ruling.decision == "invalid" else read_arguments(call, tools, secrets)
            except ValueError:
                raise Unavailable(f"the tool {call.tool} has changed") from None
            result = results[ruling.step]
            if arguments and ruling.reason == APPROVED and not result.is_error:
                written = (each.resource for each in tools[call.tool].accesses(arguments) if each.effect == "write")
                gate.note_success(Ruling("allow", APPROVED, tuple(written)))
            seen = result.text, result.is_error, result.shown_chars
            yield Step(ruling.step, call.tool, arguments, ruling.decision, *seen)
