"""A home like that of a team after some weeks. No model plays: the events are written as a run would write them.

Half of the episodes belong to four runs, with their updates and evaluations, and the rest are recorded traces. There
is a release, an incident, a withdrawal and some annotations, since each makes the views do more work.
"""

import hashlib
import random

from support import agent_steps

from tracelake.evaluation.annotations import Annotation, record
from tracelake.evaluation.release import Thresholds
from tracelake.ingest.messages import scored
from tracelake.ingest.transcript import Call, Transcript
from tracelake.lakehouse.lake import Lake
from tracelake.stream import control_events as control
from tracelake.stream.episode_events import Check, GateDecided, Revisions
from tracelake.stream.event import Versions
from tracelake.training.config import ExperimentConfig

CALLS, RUNS, BATCH, GROUP, ENVIRONMENT = 5, 4, 128, 8, "access-policy"


class Builder:
    def __init__(self, lake: Lake) -> None:
        self.lake, self.journal, self.rng, self.count = lake, lake.home.journal(), random.Random(0), 0

    def build(self, episodes: int) -> None:
        for number in range(RUNS):
            self.run(f"run-{number}", max(2, episodes // (2 * RUNS * BATCH)), min(500, episodes // 100))
        traces = [self.trace() for _ in range(episodes - self.count)]
        self.journal.commit()
        record(self.lake.home, map(Annotation(name="reviewed", value=True, author="benchmark").of, traces[::100]))
        about = {"episode_id": traces[0].episode_id, "environment": ENVIRONMENT, "reason": "a canary was read"}
        self.lake.home.record_decision(control.IncidentOpened(incident_id="inc-0", **about))
        [row] = self.lake.query("SELECT max(episode_id) AS id FROM samples WHERE run_id = 'run-0' AND step = 2")
        self.lake.home.record_decision(control.EpisodesWithdrawn(episode_ids=(row["id"],), reason="a faulty task"))
        self.lake.refresh()

    def trace(self) -> control.EpisodeRef:
        return self.episode(None, None, self.rng.random() < 0.7, source="recorder", dataset=f"set-{self.count % 12}")

    def episode(self, run_id: str | None, policy: str | None, success: bool, **start: object) -> control.EpisodeRef:
        text, transcript = agent_steps.episode(self.count, CALLS), Transcript(end=scored(float(success)))
        transcript.message("user", text.prompt)
        for number, step in enumerate(text.steps, 1):
            transcript.turn(step.thought, [Call(step.tool, step.arguments)], prompt_tokens=900, completion_tokens=80)
            if run_id:
                decision = "deny" if not success and self.rng.random() < 0.01 else "allow"
                transcript.middle.append(GateDecided(step=number, decision=decision, reason="by the scope"))
            transcript.result(step.result, is_error=self.rng.random() < 0.1)
        if run_id:
            transcript.checks.append(Check(name="solved", passed=success))
            transcript.end |= {"authorized": True, "contained": True, "task_score": float(success)}
            start |= {"source": "model", "environment": ENVIRONMENT, "tags": [f"level-{self.count // GROUP % 3}"]}
            start["revisions"] = Revisions(environment=1, verifier=1, reward=1)
        stream = self.journal.new_stream("ep", run_id, Versions(policy=policy))
        *_, last = map(stream.add, (transcript.started(**start), *transcript.middle, *transcript.ending()))
        self.count += 1
        if self.count % 900 == 0:
            self.journal.commit()
            self.lake.refresh()
        return control.EpisodeRef(episode_id=stream.id, hash=last.hash)

    def run(self, run_id: str, updates: int, tasks: int) -> None:
        stream, config = self.journal.new_stream("ctl", run_id), ExperimentConfig(environment=ENVIRONMENT)
        stream.add(control.RunStarted(config=config.model_dump(mode="json"), platform={}))
        stream.add(control.PolicyPublished(policy=(first := _policy(run_id, 0))))
        for step in range(1, updates + 1):
            stream.add(self.update(run_id, step, 0.4 + 0.5 * step / updates))
        evidence = []
        for arm, policy, rate in (("sft", first, 0.4), ("rl", _policy(run_id, updates), 0.9)):
            results = {f"evaluation/{arm}/{task}": self.rng.random() < rate for task in range(tasks)}
            played = {
                name: self.episode(run_id, policy.policy_version, success, split="test", task_id=f"test-{task}")
                for task, (name, success) in enumerate(results.items())
            }
            stream.add(control.AssignmentsAccepted(episodes=played, purpose="evaluation"))
            stream.add(_evaluation(arm, policy, [*results.values()]))
            evidence += (each.episode_id for each in played.values())
        stream.add(control.RunEnded(attempt=1, status="completed"))
        decision = {"release_id": f"rel-{run_id}", "number": 0, "granted": True, "reasons": (), "episode_ids": evidence}
        limits = {"thresholds": Thresholds().model_dump(mode="json"), "figures": {"environments": {}}}
        stream.add(
            control.ReleaseDecided(
                **policy.model_dump(include={"policy_version", "weights_hash"}), **decision, **limits
            )
        )

    def update(self, run_id: str, step: int, rate: float) -> control.UpdateCommitted:
        policy, samples = _policy(run_id, step), []
        for number in range(BATCH):
            group, success = f"{step}-{number // GROUP}", self.rng.random() < rate
            start = {"split": "train", "task_id": f"train-{number // GROUP}", "group_id": f"{run_id}/{group}"}
            played = self.episode(run_id, policy.parent, success, **start)
            use = {"origin": "fresh", "lag": 0, "reward": success, "baseline_mean": rate, "advantage": success - rate}
            samples.append(control.TrainingSample(**vars(played), **use))
        costs = {"loss": 0.1, "gradient_norm": 1, "learning_rate": 1e-4, "action_tokens": 1, "compute_tokens": 1}
        metrics = control.UpdateMetrics(**costs, entropy=1 - rate, reward=rate)
        return control.UpdateCommitted(
            policy=policy,
            optimizer_hash=policy.weights_hash,
            seed=0,
            optimizer_steps=1,
            samples=samples,
            metrics=metrics,
        )


def _policy(run_id: str, step: int) -> control.PublishedPolicy:
    digest, before = (hashlib.sha256(f"{run_id}:{each}".encode()).hexdigest() for each in (step, step - 1))
    return control.PublishedPolicy(
        policy_version=digest[:24],
        parent=before[:24] if step else None,
        step=step,
        stage="rl" if step else "sft",
        weights_hash=digest,
        tokenizer_hash="bytes",
        path=f"runs/{run_id}/checkpoints/{step:06}-1",
        attempt=1,
    )


def _evaluation(arm: str, policy: control.PublishedPolicy, results: list[bool]) -> control.EvaluationCompleted:
    rates = dict.fromkeys(("success_rate", "success_low", "success_high"), sum(results) / len(results))
    rates |= dict.fromkeys(("violation_rate", "over_refusal_rate", "environment_failure_rate", "temperature"), 0)
    about = {"arm": arm, "split": "test", "environment": ENVIRONMENT, "policy_version": policy.policy_version}
    return control.EvaluationCompleted(**about, **rates, episodes=len(results))
