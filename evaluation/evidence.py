"""The test episodes that a release may rest on. An evaluation counts whole or not at all, so none can be picked."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from tracelake.evaluation.rates import COLUMNS
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.replay.sources import Sources, Unavailable
from tracelake.rollout.provenance import revisions_of

_EPISODES = f"""
    SELECT {COLUMNS}, run_id, versions.policy AS policy_version, revisions, withdrawn, task_score,
           agent_version
    FROM episodes SEMI JOIN evaluated USING (episode_id)
    WHERE split = 'test' AND versions.policy IN (SELECT policy_version FROM policies WHERE weights_hash = ?)
    ORDER BY episode_id"""
_INCOMPLETE = "SELECT DISTINCT run_id FROM evaluated ANTI JOIN episodes USING (episode_id)"
_REVISIONS = "SELECT DISTINCT environment, revisions FROM episodes WHERE revisions IS NOT NULL"


@dataclass
class Evidence:
    episodes: list[Row] = field(default_factory=list)
    set_aside: Counter[str] = field(default_factory=Counter)
    """Evaluations, by reason."""


class Evaluations:
    """Those that were played under the budget, the evaluation temperature, the tags and the agent of one run."""

    def __init__(self, lake: Lake, run_id: str, sources: Sources) -> None:
        self._lake, self._sources = lake, sources
        configs = {row["run_id"]: json.loads(row["config"]) for row in lake.rows("runs", "SELECT * FROM runs")}
        self._conditions = {
            name: {"budget": config["budget"], "temperature": config["evaluation"]["temperature"]}
            | ({"tags": sorted(tags)} if (tags := config.get("tags")) else {})
            for name, config in configs.items()
        }
        self.conditions = self._conditions[run_id]
        played = lake.query("SELECT DISTINCT agent_version FROM episodes WHERE run_id = ? AND source = 'model'", run_id)
        self._agent_versions = {row["agent_version"] for row in played}
        self._agents = {name: (each.get("agent"), each.get("agent_command")) for name, each in configs.items()}
        self._agent = self._agents[run_id]
        self._incomplete = {row["run_id"] for row in lake.query(_INCOMPLETE)}
        self._seen: dict[str, list[Row]] = defaultdict(list)
        for row in lake.query(_REVISIONS):
            self._seen[row["environment"]].append(row["revisions"])

    def of(self, weights_hash: str) -> Evidence:
        evaluations, found = defaultdict(list), Evidence()
        for row in self._lake.query(_EPISODES, weights_hash):
            evaluations[row["run_id"], row["policy_version"], row["environment"]].append(row)
        for (run_id, _, environment), episodes in evaluations.items():
            newest = self._newest(environment)
            if self._conditions.get(run_id) != self.conditions:
                found.set_aside["of another budget, temperature or choice of tags"] += 1
            elif not self._has_its_agent(run_id, episodes):
                found.set_aside["with another agent or another version of it"] += 1
            elif run_id in self._incomplete:
                found.set_aside["of a run with episodes that are no longer trusted"] += 1
            elif any(each["withdrawn"] for each in episodes):
                found.set_aside["with withdrawn episodes"] += 1
            elif not all(_is_current(each, newest) for each in episodes):
                found.set_aside["with episodes of an older revision"] += 1
            else:
                found.episodes += episodes
        return found

    def _has_its_agent(self, run_id: str, episodes: list[Row]) -> bool:
        """A run that played no episode has only its agent's name to go by."""
        if not self._agent_versions:
            return self._agents[run_id] == self._agent
        return self._agent_versions.issuperset(each["agent_version"] for each in episodes)

    def _newest(self, environment: str) -> Row:
        """Among the home's episodes and, if it is installed, the environment itself."""
        revisions = list(self._seen[environment])
        with suppress(Unavailable):
            revisions.append(vars(revisions_of(self._sources.environment(environment))))
        return {part: max(each[part] for each in revisions) for part in revisions[0]}


def _is_current(episode: Row, newest: Row) -> bool:
    """No verifier scored an episode that failed or crossed the boundary, so none can score it anew."""
    parts = ["environment"] if episode["task_score"] is None or not episode["contained"] else newest
    return all(episode["revisions"][part] == newest[part] for part in parts)
