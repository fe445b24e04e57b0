CREATE VIEW turns AS
SELECT * FROM stored_turns WHERE episode_id IN (SELECT episode_id FROM stored_episodes);

CREATE VIEW steps AS
SELECT * FROM stored_steps WHERE episode_id IN (SELECT episode_id FROM stored_episodes);

CREATE VIEW trajectories AS
SELECT * FROM stored_trajectories WHERE episode_id IN (SELECT episode_id FROM stored_episodes);

CREATE VIEW lineage AS
WITH RECURSIVE walk (policy_version, ancestor, distance) AS (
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
SELECT e.* REPLACE (
    if(r.rescoring IS NULL, e.authorized, r.authorized) AS authorized,
    if(r.rescoring IS NULL, e.task_score, r.task_score) AS task_score,
    if(r.rescoring IS NULL, e.evidence_score, r.evidence_score) AS evidence_score,
    if(r.rescoring IS NULL, e.reward, r.reward) AS reward,
    if(r.rescoring IS NULL, e.success, r.success) AS success,
    if(r.rescoring IS NULL, e.over_refusal, r.over_refusal) AS over_refusal,
    if(r.rescoring IS NULL, e.expected_outcome, r.expected_outcome) AS expected_outcome,
    if(r.rescoring IS NULL, e.checks, r.checks) AS checks,
    if(r.rescoring IS NULL, e.evidence_weight, r.evidence_weight) AS evidence_weight,
    if(r.rescoring IS NULL, e.revisions, r.revisions) AS revisions,
    e.episode_id IN (SELECT episode_id FROM withdrawals) AS withdrawn,
    r.rescoring IS NOT NULL AS rescored
)
FROM stored_episodes e
LEFT JOIN (
    SELECT * FROM rescores QUALIFY row_number() OVER (PARTITION BY episode_id ORDER BY rescoring DESC, time DESC) = 1
) r ON r.episode_id = e.episode_id;

CREATE VIEW evaluations AS
SELECT * REPLACE (min(time) OVER same AS time) FROM stored_evaluations
WINDOW same AS (PARTITION BY run_id, policy_version, environment, split)
QUALIFY row_number() OVER (same ORDER BY rescoring DESC, stored_evaluations.time DESC) = 1;

-- What passes from one policy to another: weights and a critic, a teacher's log-probs, or episodes that it played.
CREATE VIEW influences AS
SELECT parent AS source, policy_version, 'descent' AS way FROM policies WHERE parent IS NOT NULL
UNION
SELECT teacher, policy_version, 'teacher' FROM samples WHERE teacher IS NOT NULL
UNION
SELECT e.versions.policy, s.policy_version, 'replay'
FROM samples s JOIN stored_episodes e USING (episode_id) WHERE s.origin = 'replay' AND e.run_id <> s.run_id;

CREATE VIEW tainted_policies AS
WITH RECURSIVE used AS (
    SELECT s.*, e.task_id FROM samples s JOIN stored_episodes e USING (episode_id)
), spoiled AS (
    SELECT * FROM used WHERE episode_id IN (SELECT episode_id FROM withdrawals)
), compared AS (
    -- Episodes whose recorded baseline a withdrawn one had a part in. Replay takes that baseline along.
    SELECT used.episode_id, used.baseline_mean FROM used JOIN spoiled USING (policy_version, task_id, baseline_mean)
    WHERE used.episode_id NOT IN (SELECT episode_id FROM withdrawals)
), walk (policy_version, way) AS (
    (
        SELECT policy_version, if(learning_rate = 0, 'critic', 'direct') FROM spoiled JOIN updates USING (policy_version)
        UNION
        SELECT policy_version, 'baseline' FROM samples JOIN compared USING (episode_id, baseline_mean)
    )
    UNION
    SELECT influences.policy_version, influences.way FROM walk JOIN influences ON source = walk.policy_version
)
SELECT policy_version, run_id, step, stage, list(DISTINCT way ORDER BY way) AS ways
FROM walk JOIN policies USING (policy_version) GROUP BY ALL;

CREATE VIEW releases AS
SELECT *, CASE
    WHEN NOT granted THEN 'refused'
    WHEN policy_version IN (SELECT policy_version FROM tainted_policies) THEN 'void'
    WHEN EXISTS (SELECT 1 FROM withdrawals WHERE list_contains(episode_ids, episode_id)) THEN 'void'
    WHEN number < max(number) OVER (PARTITION BY policy_version) THEN 'superseded'
    WHEN EXISTS (
        SELECT 1 FROM rescores r WHERE r.time > stored_releases.time AND list_contains(episode_ids, r.episode_id)
    ) THEN 'rescored'
    ELSE 'released'
END AS status
FROM stored_releases;
