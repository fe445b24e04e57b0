"""A run's last evaluations, and its arms compared task by task. A report and the run's page both show these."""

from collections import defaultdict
from functools import cached_property

from tracelake.evaluation import rates
from tracelake.lakehouse.query import Row, Snapshot

PLACE = "arm", "environment", "split"
ARMS = "against", "start", "sft", "sft_continued", "rl", "policy"
"""Each should beat those before it."""
_EVALUATIONS = """
    SELECT v.* EXCLUDE (time, run_id), p.step, p.run_id AS trained_in, p.weights_hash, p.path,
           v.time = max(v.time) OVER (PARTITION BY arm, environment, split) AS is_last
    FROM evaluations v LEFT JOIN policies p USING (policy_version) WHERE v.run_id = ? ORDER BY v.time"""
_EVALUATED = f"""
    SELECT {rates.COLUMNS}, split, versions.policy AS policy_version, withdrawn, rescored,
           episode_id IN (SELECT episode_id FROM turns WHERE finish_reason = 'length') AS cut_off
    FROM episodes SEMI JOIN evaluated USING (episode_id)
    WHERE run_id = ? AND versions.policy IN (FROM last_evaluated) ORDER BY episode_id"""
_COMPARED = {"success": rates.is_success, "violation": rates.is_violation, "over_refusal": rates.is_over_refusal}


class Results:
    def __init__(self, snapshot: Snapshot, run_id: str) -> None:
        self._snapshot, self._run_id = snapshot, run_id
        self.evaluations = snapshot.rows(_EVALUATIONS, run_id)
        self.final = [each for each in self.evaluations if each["is_last"]]

    def by_arm(self) -> list[Row]:
        return [*map(self._result, self.final)]

    def comparisons(self) -> list[Row]:
        """Each arm against those that it should beat."""
        arms = sorted(self.final, key=lambda each: ARMS.index(each["arm"]))
        return [
            picked(after, *PLACE)
            | {"against": before["arm"], "measure": name}
            | rates.paired(rates.by_task(self.episodes_of(before), of), rates.by_task(self.episodes_of(after), of))
            for index, after in enumerate(arms)
            for before in arms[:index]
            if picked(before, "environment", "split") == picked(after, "environment", "split")
            for name, of in _COMPARED.items()
        ]

    def episodes_of(self, evaluation: Row) -> list[Row]:
        return self._evaluated[evaluation["policy_version"], evaluation["environment"], evaluation["split"]]

    def _result(self, evaluation: Row) -> Row:
        episodes = self.episodes_of(evaluation)
        return picked(evaluation, *PLACE, "policy_version", "tasks", "attempts", "episodes") | {
            **rates.rates(episodes),
            "pass": rates.pass_rates(rates.by_task(episodes, rates.is_success)),
            "cut_off": sum(each["cut_off"] for each in episodes),
            "rescored": sum(each["rescored"] for each in episodes),
            "withdrawn": sum(each["withdrawn"] for each in episodes),
        }

    @cached_property
    def _evaluated(self) -> dict[tuple[str, str, str], list[Row]]:
        found = defaultdict(list)
        self._snapshot.list_as("last_evaluated", {each["policy_version"] for each in self.final})
        for row in self._snapshot.rows(_EVALUATED, self._run_id):
            found[row["policy_version"], row["environment"], row["split"]].append(row)
        return found


def picked(row: Row, *names: str) -> Row:
    return {name: row[name] for name in names}
