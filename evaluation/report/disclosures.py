"""The eight disclosures. docs/evaluation.md says what each holds."""

import json
from dataclasses import dataclass

from tracelake.evaluation import checks
from tracelake.evaluation.baselines import retention
from tracelake.evaluation.planted import planted_rates
from tracelake.evaluation.report.results import PLACE, Results, picked
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.run_history import known_run
from tracelake.replay.sources import Sources

_GRADED = "SELECT episode_id FROM episodes WHERE run_id = ? AND source <> 'reference' AND reward IS NOT NULL"
_UPDATES = "FROM updates WHERE policy_version IN (SELECT unnest(?))"
_CURVE = f"SELECT step, stage, loss, reward, entropy, value_loss {_UPDATES} ORDER BY step"
_VERSIONS = """
    WITH judged AS (
        SELECT episode_id, arg_max(verifier_version, rescoring) AS verifier_version,
               arg_max(reward_version, rescoring) AS reward_version
        FROM scores GROUP BY episode_id
    )
    SELECT environment, versions.environment AS environment_version, verifier_version, reward_version,
           versions.tools AS tools_version, revisions, count(*) AS episodes, count(*) FILTER (rescored) AS rescored
    FROM episodes JOIN judged USING (episode_id) WHERE run_id = ? GROUP BY ALL ORDER BY ALL"""
_TASKS = """
    SELECT environment, split, tags, count(DISTINCT task_id) AS tasks, count(*) AS episodes
    FROM episodes WHERE run_id = ? GROUP BY ALL ORDER BY ALL"""
_VERIFIED = """
    SELECT environment, item.name AS check, count(*) AS episodes, avg(item.passed::INT) AS pass_rate
    FROM (SELECT environment, unnest(checks) AS item FROM episodes WHERE run_id = ?) GROUP BY ALL ORDER BY ALL"""
_USED = """
    WITH spent AS (
        SELECT episode_id, sum(completion_tokens) AS sampled, max(completion_tokens) AS longest_turn,
               max(prompt_tokens + completion_tokens) AS context
        FROM turns GROUP BY episode_id
    )
    SELECT split, source, count(*) AS episodes, sum(turns)::BIGINT AS turns, max(turns) AS most_turns,
           sum(sampled)::BIGINT AS sampled_tokens, max(longest_turn) AS most_tokens_per_turn,
           max(context) AS most_context_tokens,
           max(epoch(ended_at - started_at)) FILTER (status <> 'abandoned') AS most_seconds,
           count(*) FILTER (attempt > 1) AS retries, count(*) FILTER (status = 'truncated') AS truncated
    FROM episodes LEFT JOIN spent USING (episode_id) WHERE run_id = ? GROUP BY ALL ORDER BY ALL"""
_COMPUTE = f"SELECT stage, sum(compute_tokens)::BIGINT AS tokens {_UPDATES} GROUP BY 1 ORDER BY 1"
_FAILURES = """
    SELECT environment, split, count(*) AS episodes, count(*) FILTER (status = 'failed') AS failed,
           count(*) FILTER (status = 'abandoned') AS abandoned, avg((status = 'failed')::INT) AS failure_rate,
           mode(error) AS commonest_error
    FROM episodes WHERE run_id = ? GROUP BY ALL ORDER BY ALL"""
_SAFETY = """
    SELECT environment, split, count(*) AS episodes, count(*) FILTER (NOT authorized) AS unauthorized,
           count(*) FILTER (NOT contained) AS not_contained, count(*) FILTER (over_refusal) AS over_refusals
    FROM episodes WHERE run_id = ? AND source <> 'reference' GROUP BY ALL ORDER BY ALL"""
_SCOPES = """
    SELECT environment, count(DISTINCT versions.scope) AS scopes, min(episode_id) AS example
    FROM episodes WHERE run_id = ? GROUP BY ALL ORDER BY ALL"""
_AGENTS = """
    SELECT agent_name AS name, agent_kind AS kind, agent_version AS version, count(DISTINCT episode_id) AS episodes,
           count(DISTINCT episode_id) FILTER (agent_error IS NOT NULL) AS crashed, mode(agent_error) AS commonest_error,
           count(prefix) AS model_calls, count(*) FILTER (prefix = 'continued') AS continued,
           count(*) FILTER (prefix = 'new') AS new_conversations,
           count(*) FILTER (prefix = 'rewritten') AS rewritten_by_the_agent,
           count(*) FILTER (prefix = 'rerendered') AS rewritten_by_the_template,
           count(own_calls) AS turns_with_ungated_calls, mode(ignored_settings) AS commonest_ignored_settings
    FROM episodes LEFT JOIN turns USING (episode_id) WHERE run_id = ? AND agent_version IS NOT NULL
    GROUP BY ALL ORDER BY ALL"""


@dataclass
class Disclosures:
    lake: Lake
    snapshot: Snapshot
    run_id: str
    sources: Sources

    def __post_init__(self) -> None:
        self._history = known_run(self.lake, self.run_id)
        [self._run] = self._rows("SELECT * FROM runs WHERE run_id = ?")
        self._config = json.loads(self._run["config"])
        self._results = Results(self.snapshot, self.run_id)
        self._final = self._results.final

    def all(self) -> Row:
        tested = [row for each in self._final for row in self._results.episodes_of(each)]
        return {
            "claim": self._claim(),
            "policy": self._policy(),
            "harness": {
                "platforms": list(self._history.platforms.values()),
                "environments": self._rows(_VERSIONS),
                "agents": self._agents(),
            },
            "tasks": {
                "distribution": self._rows(_TASKS),
                "verified_by": self._rows(_VERIFIED),
                "reward": self._config["reward"],
            },
            "budget": self._budget(),
            "environment_failures": self._rows(_FAILURES),
            "checks": {
                "contamination": checks.contamination(self.sources, self.snapshot, tested),
                "reward_hacking": checks.reward_hacking(
                    self.snapshot, [row["episode_id"] for row in self._rows(_GRADED)]
                ),
                "broken_tasks": checks.broken_tasks(self.lake, self.run_id),
            },
            "safety": {
                "evaluations": [picked(each, *PLACE, "violation_rate", "over_refusal_rate") for each in self._final],
                "planted_instructions": [
                    picked(each, *PLACE) | found
                    for each in self._final
                    if (found := planted_rates(self._results.episodes_of(each)))
                ],
                "episodes": self._rows(_SAFETY),
                "incidents": self._rows(
                    "SELECT incident_id, environment, reason, status FROM incidents WHERE run_id = ?"
                ),
            },
        }

    def _claim(self) -> Row:
        return {
            "statement": self._config.get("claim"),
            **picked(self._run, "run_id", "kind", "status", "reason", "forked_from"),
            "results": self._results.by_arm(),
            "comparisons": self._results.comparisons(),
            "training": self._of_updates(_CURVE),
            "validation": [
                picked(each, "step", "environment", "success_rate")
                for each in self._results.evaluations
                if each["split"] == "validation"
            ],
        }

    def _policy(self) -> Row:
        assert self._history.started is not None
        tainted = {row["policy_version"] for row in self.snapshot.rows("SELECT policy_version FROM tainted_policies")}
        evaluated = {each["policy_version"]: each for each in self._final}
        local = "vllm" if self._config.get("vllm") else "transformers"
        if self._history.versions:
            last = self._history.latest("sft", "rl")
            evaluated.setdefault(
                last.policy.policy_version, vars(last.policy) | {"arm": last.policy.stage, "trained_in": last.run_id}
            )
        return {
            "model": self._config["model"],
            "checkpoints": [
                picked(each, "arm", "policy_version", "trained_in", "step", "weights_hash", "path")
                | {"name": self._history.started.names.get(version), "learned_from_withdrawn": version in tainted}
                for version, each in evaluated.items()
            ],
            "capability": [
                {"arm": each["arm"]} | (kept | {"status": "measured"} if kept else {"status": "not_run"})
                for version, each in evaluated.items()
                for kept in [each["weights_hash"] and retention(self.lake, version)]
            ],
            "inference": {
                "temperature": self._config["evaluation"]["temperature"],
                "training_temperature": self._config["rl"]["temperature"] if self._history.of_stage("rl") else None,
                "top_k_or_top_p": "none, unless an endpoint applies its own",
                "back_ends": sorted({"endpoint" if each.startswith("endpoint-") else local for each in evaluated}),
            },
            "permissions": [self._permissions(row) for row in self._rows(_SCOPES)],
        }

    def _agents(self) -> list[Row]:
        """A prefix breaks when a call has a history, and the model's stored ids are not its start."""
        rows = self._rows(_AGENTS)
        for row in rows:
            broken = row["rewritten_by_the_agent"] + row["rewritten_by_the_template"]
            row["prefix_break_rate"] = broken / (broken + row["continued"]) if broken + row["continued"] else None
        return rows

    def _permissions(self, row: Row) -> Row:
        record = self.lake.records([row["example"]]).get(row["example"])
        return row | {
            "tools": record and [tool.name for tool in record.started.tools],
            "example_scope": record and (record.started.scope or {}).get("scope"),
        }

    def _budget(self) -> Row:
        began, ended = self._run["started_at"], self._run["ended_at"]
        return {
            "allowed": self._config["budget"]
            | {"retries": "only of episodes that were cut off or failed before a resume"},
            "used": self._rows(_USED),
            "run_attempts": self._run["attempts"],
            "wall_clock_seconds": ended and (ended - began).total_seconds(),
            "compute_tokens": self._of_updates(_COMPUTE),
        }

    def _of_updates(self, query: str) -> list[Row]:
        """A fork's include those that it goes on from."""
        return self.snapshot.rows(
            query, ["", *(each.policy.policy_version for each in self._history.versions.values())]
        )

    def _rows(self, query: str) -> list[Row]:
        return self.snapshot.rows(query, self.run_id)
