"""What new scores do to the evaluations that their episodes belong to."""

from tracelake.evaluation.rates import rates
from tracelake.lakehouse.lake import Lake
from tracelake.replay.corrections.rescoring import Rescoring
from tracelake.stream.control_events import EvaluationCompleted, RevisedEvaluation

_AFFECTED = """
    SELECT v AS evaluation, list(e) AS episodes FROM evaluations v JOIN evaluated USING (run_id)
    JOIN (SELECT * EXCLUDE (checks, error) FROM episodes) e ON e.episode_id = evaluated.episode_id
        AND (e.versions.policy, e.environment, e.split) = (v.policy_version, v.environment, v.split)
    GROUP BY evaluation HAVING bool_or(e.episode_id IN (SELECT unnest(?))) ORDER BY min(v.time)"""


def revise_evaluations(lake: Lake, plan: Rescoring) -> None:
    new = {each.episode_id: vars(each) for each in plan.scores}
    for row in lake.query(_AFFECTED, [*new, ""]):
        old, now = row["evaluation"], rates([each | new.get(each["episode_id"], {}) for each in row["episodes"]])
        if changes := {name: [old[name], rate] for name, rate in now.items() if not _close(old[name], rate)}:
            place = {name: old[name] for name in ("run_id", "arm", "environment", "split", "policy_version")}
            plan.changed_evaluations.append(place | changes)
            evaluation = EvaluationCompleted.model_validate(old | now)
            plan.revised.append(RevisedEvaluation(run_id=old["run_id"], evaluation=evaluation))


def _close(old: float | None, new: float | None) -> bool:
    return old == new if old is None or new is None else abs(old - new) < 1e-9
