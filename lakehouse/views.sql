-- DuckDB and Spark both run this. views.py fills in the words in braces, on which they differ.

CREATE VIEW prices AS
SELECT model, input_price, cached_price, output_price, time
FROM (SELECT *, row_number() OVER (PARTITION BY model ORDER BY time DESC) AS place FROM stored_prices) WHERE place = 1;

CREATE VIEW turns AS
SELECT episode_id, turn, text, reasoning, prompt_tokens, completion_tokens, agent, finish_reason, parent, prefix,
    own_calls, ignored_settings, model, started_at, seconds, cached_tokens, reasoning_tokens,
    coalesce(own_cost, cost) AS cost, if(own_cost IS NULL, cost_basis, 'own') AS cost_basis, imitate, first_message
FROM (
    SELECT t.*, if(cost_basis = 'source' OR cached_tokens > prompt_tokens, NULL, (
        (prompt_tokens - coalesce(cached_tokens, 0)) * input_price + coalesce(cached_tokens, 0) * cached_price
        + completion_tokens * output_price
    ) / 1e6) AS own_cost
    FROM stored_turns t LEFT JOIN prices p ON p.model = t.model
)
WHERE episode_id IN (SELECT episode_id FROM stored_episodes);

CREATE VIEW steps AS
SELECT * FROM stored_steps WHERE episode_id IN (SELECT episode_id FROM stored_episodes);

CREATE VIEW other_messages AS
SELECT * FROM stored_other_messages WHERE episode_id IN (SELECT episode_id FROM stored_episodes);

CREATE VIEW messages AS
SELECT episode_id, position, role, agent, text, turn, NULL AS step FROM other_messages
UNION ALL
SELECT episode_id, first_message, 'reasoning', agent, reasoning, turn, NULL FROM turns WHERE reasoning <> ''
UNION ALL
SELECT episode_id, first_message + if(reasoning <> '', 1, 0), 'assistant', agent, text, turn, NULL
FROM turns WHERE text <> ''
UNION ALL
SELECT episode_id, call_message, 'call', agent, tool || ' ' || arguments, turn, step
FROM steps LEFT JOIN (SELECT episode_id, turn, agent FROM turns WHERE agent IS NOT NULL) USING (episode_id, turn)
UNION ALL
SELECT episode_id, coalesce(result_message, call_message), 'tool', agent, observation, turn, step
FROM steps LEFT JOIN (SELECT episode_id, turn, agent FROM turns WHERE agent IS NOT NULL) USING (episode_id, turn)
WHERE observation IS NOT NULL;

-- Each author's last word under each name, and the named scores that other agents' traces came with.
CREATE VIEW annotations AS
SELECT episode_id, name, value, text, author, kind, comment, cited_steps, question, judge_version, time, stream_id
FROM (
    SELECT *, row_number() OVER (PARTITION BY episode_id, name, author, kind ORDER BY time DESC) AS place
    FROM stored_annotations
)
WHERE place = 1 AND (value IS NOT NULL OR text IS NOT NULL)
    AND episode_id NOT IN (SELECT episode_id FROM stored_episodes WHERE purged)
UNION ALL
SELECT episode_id, c.name,
    CASE
        WHEN abs(try_cast(c.detail AS DOUBLE)) < 1e308 THEN try_cast(c.detail AS DOUBLE)
        WHEN c.passed THEN 1
        WHEN lower(c.detail) IN ('false', 'no') OR (format = 'inspect' AND c.detail IN ('I', 'N')) THEN 0
        WHEN format = 'inspect' AND c.detail = 'P' THEN 0.5
    END,
    if(abs(try_cast(c.detail AS DOUBLE)) < 1e308, NULL, c.detail),
    coalesce(format, source), 'source', NULL, NULL, NULL, NULL, ended_at, NULL
FROM (
    SELECT episode_id, format, source, ended_at, {unnest}(checks) AS c FROM stored_episodes
    WHERE source IN ('import', 'recorder', 'otlp')
);

-- A segment with a trunk is stored without the ids that it shares with that segment. A trunk's own `shared` is 0.
CREATE VIEW trajectories AS
SELECT s.episode_id, s.segment,
    if(s.trunk IS NULL, s.token_ids, {slice}(t.token_ids, 1, CAST(s.shared AS INT)) || s.token_ids) AS token_ids,
    if(s.trunk IS NULL, s.action_mask, {repeat}({false}, CAST(s.shared AS INT)) || s.action_mask) AS action_mask,
    s.logprobs, s.tokenizer_hash, s.policy_versions, s.temperature
FROM stored_trajectories s
LEFT JOIN (SELECT episode_id, segment, token_ids FROM stored_trajectories WHERE shared = 0) t
    ON t.episode_id = s.episode_id AND t.segment = s.trunk
WHERE s.episode_id IN (SELECT episode_id FROM stored_episodes);

-- A dead attempt's updates may arrive late. From the first step that a later attempt made, none of them counts.
CREATE VIEW policies AS
SELECT policy_version, parent, run_id, step, stage, weights_hash, tokenizer_hash, path, attempt
FROM (SELECT *, max(attempt) OVER (PARTITION BY run_id ORDER BY step) AS newest FROM stored_policies)
WHERE attempt = newest;

CREATE VIEW updates AS
SELECT u.* FROM stored_updates u SEMI JOIN policies USING (policy_version, attempt);

CREATE VIEW samples AS
SELECT s.* FROM stored_samples s SEMI JOIN policies USING (policy_version, attempt);

CREATE VIEW lineage AS
WITH RECURSIVE walk (policy_version, ancestor, distance) {deep} AS (
    SELECT policy_version, policy_version, 0 FROM policies
    UNION ALL
    SELECT walk.policy_version, policies.parent, walk.distance + 1
    FROM walk JOIN policies ON policies.policy_version = walk.ancestor
    WHERE policies.parent IS NOT NULL
)
SELECT * FROM walk;

CREATE VIEW scores AS
SELECT episode_id, 0 AS rescoring, NULL AS reason, authorized, task_score, evidence_score, reward, success,
    over_refusal, expected_outcome, checks, evidence_weight, revisions, versions.verifier AS verifier_version,
    versions.reward AS reward_version, ended_at AS time
FROM stored_episodes
UNION ALL
SELECT * FROM rescores;

CREATE VIEW episodes AS
SELECT e.episode_id, run_id, environment, task_id, coalesce(e.split, l.split) AS split, source,
    coalesce(e.dataset, l.dataset) AS dataset, group_id, seed, status, stop_reason, versions,
    if(rescoring IS NULL, e.authorized, r.authorized) AS authorized,
    contained,
    if(rescoring IS NULL, e.task_score, r.task_score) AS task_score,
    if(rescoring IS NULL, e.evidence_score, r.evidence_score) AS evidence_score,
    if(rescoring IS NULL, e.reward, r.reward) AS reward,
    if(rescoring IS NULL, e.success, r.success) AS success,
    quarantined,
    w.episode_id IS NOT NULL AS withdrawn,
    rescoring IS NOT NULL AS rescored,
    outcome,
    if(rescoring IS NULL, e.expected_outcome, r.expected_outcome) AS expected_outcome,
    if(rescoring IS NULL, e.over_refusal, r.over_refusal) AS over_refusal,
    if(rescoring IS NULL, e.checks, r.checks) AS checks,
    error, tags, assignment_id, attempt,
    if(rescoring IS NULL, e.revisions, r.revisions) AS revisions,
    if(rescoring IS NULL, e.evidence_weight, r.evidence_weight) AS evidence_weight,
    tokenizer_hash, turns, steps, worker, final_state, hash, started_at, ended_at, format, model,
    source_file, source_hash, metadata, purged, agent_name, agent_kind, agent_version, agent_error, refusals,
    e.user, session, unread
FROM stored_episodes e
LEFT JOIN (
    SELECT * FROM (
        SELECT *, row_number() OVER (PARTITION BY episode_id ORDER BY rescoring DESC, time DESC) AS place FROM rescores
    ) WHERE place = 1
) r ON r.episode_id = e.episode_id
LEFT JOIN (SELECT DISTINCT episode_id FROM withdrawals) w ON w.episode_id = e.episode_id
LEFT JOIN (
    -- Should two labels disagree, a held-out split wins.
    SELECT episode_id, min(dataset) AS dataset, coalesce(min(nullif(split, 'train')), min(split)) AS split
    FROM labels GROUP BY episode_id
) l ON l.episode_id = e.episode_id;

CREATE VIEW evaluations AS
SELECT run_id, arm, split, environment, policy_version, temperature, episodes, success_rate, success_low, success_high,
    violation_rate, over_refusal_rate, environment_failure_rate, tasks, attempts, rescoring, first_time AS time
FROM (
    SELECT *, min(time) OVER (PARTITION BY run_id, policy_version, environment, split) AS first_time,
        row_number() OVER (
            PARTITION BY run_id, policy_version, environment, split ORDER BY rescoring DESC, time DESC
        ) AS place
    FROM stored_evaluations
) WHERE place = 1;

-- What passes from one policy to another: weights and a critic, a teacher's log-probs, or episodes that it played.
CREATE VIEW influences AS
SELECT parent AS source, policy_version, 'descent' AS way FROM policies WHERE parent IS NOT NULL
UNION
SELECT teacher, policy_version, 'teacher' FROM samples WHERE teacher IS NOT NULL
UNION
SELECT e.versions.policy, s.policy_version, 'replay'
FROM samples s JOIN stored_episodes e USING (episode_id) WHERE s.origin = 'replay' AND e.run_id <> s.run_id
UNION
SELECT e.versions.policy, s.policy_version, 'teacher'
FROM samples s JOIN stored_episodes e USING (episode_id) WHERE s.origin = 'demonstration' AND e.source = 'model';

CREATE VIEW tainted_policies AS
WITH RECURSIVE used AS (
    -- An episode whose key was revoked has left `episodes`, but not the weights.
    SELECT s.*, e.task_id FROM samples s LEFT JOIN stored_episodes e USING (episode_id)
    WHERE s.policy_version IN (SELECT policy_version FROM stored_samples SEMI JOIN withdrawals USING (episode_id))
), spoiled AS (
    SELECT * FROM used WHERE episode_id IN (SELECT episode_id FROM withdrawals)
), compared AS (
    -- Episodes whose recorded baseline a withdrawn one had a part in. Replay takes that baseline along.
    SELECT used.episode_id, used.baseline_mean FROM used JOIN spoiled USING (policy_version, baseline_mean)
    WHERE (spoiled.task_id IS NULL OR spoiled.task_id = used.task_id)
        AND used.episode_id NOT IN (SELECT episode_id FROM withdrawals)
), edges AS {once} (
    SELECT * FROM influences
), walk (policy_version, way) {deep} AS (
    (
        SELECT policy_version, if(learning_rate = 0, 'critic', 'direct') FROM spoiled JOIN updates USING (policy_version)
        UNION
        SELECT policy_version, 'baseline' FROM samples JOIN compared USING (episode_id, baseline_mean)
    )
    {again}
    SELECT DISTINCT edges.policy_version, edges.way FROM walk JOIN edges ON source = walk.policy_version
)
SELECT policy_version, run_id, step, stage, array_sort(array_agg(DISTINCT way)) AS ways
FROM walk JOIN policies USING (policy_version) GROUP BY ALL;

CREATE VIEW releases AS
SELECT *, CASE
    WHEN NOT granted THEN 'refused'
    WHEN policy_version IN (SELECT policy_version FROM tainted_policies) THEN 'void'
    WHEN EXISTS (SELECT 1 FROM withdrawals WHERE array_contains(episode_ids, episode_id)) THEN 'void'
    WHEN number < max(number) OVER (PARTITION BY policy_version) THEN 'superseded'
    WHEN EXISTS (SELECT 1 FROM incidents WHERE incidents.status = 'open') THEN 'held'
    WHEN EXISTS (
        SELECT 1 FROM rescores r WHERE r.time > stored_releases.time AND array_contains(episode_ids, r.episode_id)
    ) THEN 'rescored'
    ELSE 'released'
END AS status
FROM stored_releases;
