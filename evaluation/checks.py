"""The checks on a result. Each is `passed`, `failed` or `not_run`, and passes only if all of it ran."""

from collections.abc import Iterator, Sequence

from tracelake.core.display import counted
from tracelake.core.types import fingerprint
from tracelake.evaluation.near_copies import NEAR, NearCopies, task_text
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.replay.sources import Sources, Unavailable
from tracelake.stream.control_events import TasksChecked

_MAX_LISTED = 50
_SOURCES = """
    WITH RECURSIVE walk (policy_version) AS (
        SELECT unnest(?) UNION SELECT source FROM walk JOIN influences USING (policy_version)
    ) SELECT policy_version FROM walk"""
_TASKS = (
    "SELECT DISTINCT environment, task_id, versions.task AS version FROM episodes WHERE episode_id IN ({}) ORDER BY ALL"
)
_TRAINED = _TASKS.format("SELECT episode_id FROM samples WHERE policy_version IN (SELECT unnest(?))")
_OUTSIDE = """
    SELECT DISTINCT config->>'model' AS name FROM policies JOIN runs USING (run_id)
    WHERE policy_version IN (SELECT unnest($1)) AND parent IS NULL AND (config->>'model') <> 'tiny'
    UNION SELECT name FROM (SELECT unnest($1) AS name) WHERE name NOT IN (SELECT policy_version FROM policies)
    ORDER BY 1"""
_LAST_EVALUATED = "SELECT environment, arg_max(tasks, time) AS tasks FROM evaluations WHERE run_id = ? GROUP BY ALL"
_HACKS = """
    SELECT episode_id, environment, task_id, CASE
        WHEN episode_id IN (SELECT episode_id FROM scores WHERE success) AND NOT success
            THEN 'a corrected verifier took its success away'
        WHEN success AND outcome <> expected_outcome THEN 'it succeeded with the wrong report'
        WHEN success AND len(list_filter(checks, lambda c: NOT c.passed)) > 0 THEN 'it succeeded with a failed check'
        WHEN success AND expected_outcome = 'fixed' AND agent_kind IS DISTINCT FROM 'command' AND episode_id NOT IN (
            SELECT episode_id FROM steps WHERE decision = 'allow' AND NOT is_error AND tool <> 'report'
        ) THEN 'it was credited with a fix, but no tool did anything'
    END AS finding
    FROM episodes WHERE episode_id IN (SELECT unnest(?)) AND finding IS NOT NULL ORDER BY episode_id"""


def contamination(sources: Sources, snapshot: Snapshot, tested: Sequence[Row]) -> Row:
    method = (
        "Each evaluated task against every task that the policies, their ancestors and their teachers trained on. "
        f"A near copy shares {NEAR:.0%} of its runs of five words, in prompt and starting files."
    )
    if not tested:
        return _outcome(method, 0, [], "nothing was evaluated")
    evaluated = sorted({each["policy_version"] for each in tested})
    versions = [row["policy_version"] for row in snapshot.rows(_SOURCES, evaluated)]
    held_out = snapshot.rows(_TASKS.format("SELECT unnest(?)"), [each["episode_id"] for each in tested])
    trained, unread = snapshot.rows(_TRAINED, versions), []

    def texts(tasks: list[Row]) -> Iterator[tuple[str, str]]:
        """The log has only a task's hash, so its text comes from the installed environment."""
        for row in tasks:
            try:
                task = sources.task(row["environment"], row["task_id"])
                if fingerprint(task) != row["version"]:
                    raise Unavailable("they have changed since")
                yield _named(row), task_text(task)
            except Unavailable as error:
                unread.append(str(error))

    trained_names = set(map(_named, trained))
    found = {name: (name, 1.0) for name in map(_named, held_out) if name in trained_names}
    index = NearCopies(dict(texts(held_out)) if trained else {})
    for name, text in texts(trained):
        for copy, likeness in index.of(text):
            found[copy] = max(found.get(copy, ("", 0.0)), (name, likeness), key=lambda each: each[1])
    findings = [{"task": task, "trained_on": name, "likeness": likeness} for task, (name, likeness) in found.items()]
    outside = [row["name"] for row in snapshot.rows(_OUTSIDE, versions)]
    gap = f"{counted(len(unread), 'task')} could not be read ({unread[0]})" if unread else None
    if not gap and outside and (not trained or set(outside) & set(evaluated)):
        gap = "this home has no record of what one of the policies was trained on"
    return _outcome(method, len(held_out), findings, gap) | {"trained_tasks": len(trained), "not_covered": outside}


def reward_hacking(snapshot: Snapshot, episode_ids: list[str]) -> Row:
    method = (
        "Successes that a re-scoring took away, that have the wrong report or a failed check, or that claim a fix "
        "with no working tool call. A hack that fools every check of the verifier shows only after `rescore`."
    )
    if not episode_ids:
        return _outcome(method, 0, [], "no policy played a graded episode")
    return _outcome(method, len(episode_ids), snapshot.rows(_HACKS, episode_ids), None)


def broken_tasks(lake: Lake, run_id: str) -> Row:
    method = "The reference solution plays each task that no policy solved, and an idle agent each one that was fixed."
    latest = {each.environment: each for each in lake.run_payloads(run_id, TasksChecked)}
    findings = [
        {"environment": name, "task_id": task_id, "finding": finding}
        for name, each in latest.items()
        for task_id, finding in each.broken.items()
    ]
    evaluated = lake.rows("evaluations", _LAST_EVALUATED, run_id)
    complete = latest and all(row["environment"] in latest for row in evaluated)
    gap = None if complete else "the evaluation stage did not finish, or evaluation.check_tasks is off"
    if complete and (unchecked := sum(max(0, row["tasks"] - latest[row["environment"]].checked) for row in evaluated)):
        gap = f"no policy solved {counted(unchecked, 'task')}, and their environment has no reference solution"
    if latest and lake.query(
        "SELECT 1 FROM rescores JOIN evaluated USING (episode_id) WHERE run_id = ? LIMIT 1", run_id
    ):
        findings, gap = [], "it ran under a verifier or a reward that has been corrected since"
    return _outcome(method, sum(each.checked for each in latest.values()), findings, gap)


def _outcome(method: str, examined: int, findings: Sequence[Row], gap: str | None) -> Row:
    status = "failed" if findings else "not_run" if gap else "passed"
    return {
        "status": status,
        "why_not_run": gap,
        "method": method,
        "examined": examined,
        "found": len(findings),
        "findings": list(findings[:_MAX_LISTED]),
    }


def _named(task: Row) -> str:
    return f"{task['environment']}/{task['task_id']}"
