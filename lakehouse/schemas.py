"""The columns of every table. docs/tables.md explains them."""

import pyarrow as pa

from tracelake.stream.event import Versions

REVISION = 17
"""Of the derived tables and the rules that fill them. With another, they are built again."""
_TIME = pa.timestamp("us", "UTC")
_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "real": pa.float64(),
    "bool": pa.bool_(),
    "time": _TIME,
    "bytes": pa.binary(),
    "texts": pa.list_(pa.string()),
    "ints": pa.list_(pa.int64()),
    "ids": pa.list_(pa.int32()),
    "bools": pa.list_(pa.bool_()),
    "reals": pa.list_(pa.float32()),
    "versions": pa.struct(dict.fromkeys(Versions.model_fields, pa.string())),
    "revisions": pa.struct(dict.fromkeys(["environment", "verifier", "reward"], pa.int64())),
    "checks": pa.list_(pa.struct({"name": pa.string(), "passed": pa.bool_(), "detail": pa.string()})),
}


def _columns(spelled: str) -> pa.Schema:
    """Names with a colon and a type from `_TYPES`. A bare name is text."""
    columns = [column.partition(":") for column in spelled.split()]
    return pa.schema({name: _TYPES[kind or "text"] for name, _, kind in columns})


SCHEMAS = {
    "events": _columns("""
        stream_id seq:int type schema_version:int time:time run_id versions:versions payload prev_hash hash
        signature signer salt payload_digest log partition:int offset:int position:int"""),
    "dead_letters": _columns("log partition:int offset:int error record:bytes time:time"),
    "runs": _columns(
        "run_id kind config status reason attempts:int forked_from platform started_at:time ended_at:time"
    ),
    "policies": _columns("policy_version parent run_id step:int stage weights_hash tokenizer_hash path attempt:int"),
    "updates": _columns("""
        run_id step:int stage policy_version loss:real reward:real entropy:real kl:real gradient_norm:real
        sampler_trainer_gap:real clipped_share:real equal_reward_share:real effective_sample_size:real
        replay_effective_sample_size:real learning_rate:real optimizer_steps:int episodes:int left_out
        value_loss:real teacher_kl:real reference_kl:real action_tokens:int compute_tokens:int
        token_figures time:time attempt:int groups_carried:ints"""),
    "samples": _columns("""
        run_id step:int policy_version ordinal:int episode_id hash origin lag:int reward:real penalty:real
        baseline_mean:real baseline_std:real advantage:real weight:real priority:real teacher attempt:int"""),
    "evaluations": _columns("""
        run_id arm split environment policy_version temperature:real episodes:int success_rate:real
        success_low:real success_high:real violation_rate:real over_refusal_rate:real
        environment_failure_rate:real tasks:int attempts:int rescoring:int time:time"""),
    "evaluated": _columns("run_id episode_id"),
    "capabilities": _columns(
        "policy_version weights_hash run_id frozen:bool text_hash text_loss:real benchmarks number:int time:time"
    ),
    "withdrawals": _columns("episode_id reason condition time:time"),
    "labels": _columns("episode_id dataset split"),
    "opinions": _columns("episode_id question judge judge_version grade:int text time:time"),
    "annotations": _columns("""
        episode_id name value:real text author kind comment cited_steps:ints question judge_version time:time
        stream_id"""),
    "prices": _columns("model input_price:real cached_price:real output_price:real time:time"),
    "rescores": _columns("""
        episode_id rescoring:int reason authorized:bool task_score:real evidence_score:real reward:real success:bool
        over_refusal:bool expected_outcome checks:checks evidence_weight:real revisions:revisions verifier_version
        reward_version time:time"""),
    "releases": _columns("""
        release_id policy_version weights_hash number:int granted:bool reasons:texts thresholds figures
        episode_ids:texts time:time"""),
    "incidents": _columns(
        "incident_id run_id episode_id environment reason status time:time closing_reason closed_at:time"
    ),
    "lost_blobs": _columns("episode_id blob"),
    "turns": _columns("""
        episode_id turn:int text reasoning prompt_tokens:int completion_tokens:int agent finish_reason
        parent:int prefix own_calls ignored_settings
        model started_at:time seconds:real cached_tokens:int reasoning_tokens:int cost:real cost_basis imitate:bool
        first_message:int"""),
    "steps": _columns("""
        episode_id turn:int step:int tool arguments decision reason observation is_error:bool
        started_at:time seconds:real call_message:int result_message:int"""),
    "other_messages": _columns("episode_id position:int role agent text turn:int"),
    "trajectories": _columns("""
        episode_id segment:int token_ids:ids action_mask:bools logprobs:reals tokenizer_hash
        policy_versions:texts temperature:real trunk:int shared:int"""),
    # Last, because tables commit in this order and a row here promises that the others have theirs.
    "episodes": _columns("""
        episode_id run_id environment task_id split source dataset group_id seed:int status stop_reason
        versions:versions authorized:bool contained:bool task_score:real evidence_score:real reward:real
        success:bool quarantined:bool withdrawn:bool rescored:bool outcome expected_outcome over_refusal:bool
        checks:checks error tags:texts assignment_id attempt:int revisions:revisions evidence_weight:real
        tokenizer_hash turns:int steps:int worker final_state hash started_at:time ended_at:time
        format model source_file source_hash metadata purged:bool
        agent_name agent_kind agent_version agent_error refusals:texts user session unread:texts"""),
}
DERIVED = [name for name in SCHEMAS if name not in ("events", "dead_letters")]
TEXT_TABLES = "turns", "steps", "other_messages", "trajectories", "opinions", "annotations"
"""Those whose rows hold an episode's content, or may quote it. Quarantine hides them, and a purge erases them."""
