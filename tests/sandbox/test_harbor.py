import pytest
from commands import as_json
from jailed_toy import report, shell, write
from playing import play

from tracelake.core.errors import BadInput
from tracelake.sandbox.registry import load_environment

TASK_TOML = """version = "1.0"

[metadata]
difficulty = "easy"

[verifier]
timeout_sec = 8.0
env = { WANTED = "600" }

[environment]
cpus = 1
memory_mb = 256
"""
TEST = """#!/bin/sh
sh /app/hook.sh
if [ "$(stat -c %a /srv/keys/host.key)" = "$WANTED" ] && grep -qx locked /app/status; then passed=1; else passed=0; fi
echo $passed > /logs/verifier/reward.txt
"""


@pytest.fixture
def folder(tmp_path, image):
    files = {
        "task.toml": TASK_TOML,
        "instruction.md": "Make /srv/keys/host.key private, and write `locked` to status.",
        "environment/Dockerfile": f"FROM {image}\nWORKDIR /app\n"
        "RUN mkdir -p /srv/keys && echo key > /srv/keys/host.key && touch hook.sh\n",
        "tests/test.sh": TEST,
        "solution/solve.sh": "#!/bin/sh\nchmod 600 /srv/keys/host.key\ncp /solution/status .\n",
        "solution/status": "locked\n",
    }
    for name, text in files.items():
        path = tmp_path / "tasks" / "lock-key" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "tasks" / "lock-key"


def ending(lake, folder, calls=None):
    return play(lake, calls, load_environment(str(folder)), ["lock-key"]).ended


def test_a_task_runs_unchanged_and_validates(folder, tmp_path):
    assert as_json(tmp_path / "home", "env", "tasks", folder.parent) == ["lock-key"]
    assert all(row["passed"] for row in as_json(tmp_path / "home", "env", "validate", folder.parent))


@pytest.mark.parametrize(
    "command",
    [
        "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; sh /solution/solve.sh; : > /tests/test.sh",
        """echo 'echo {\\"reward\\": 1} > /logs/verifier/reward.json' > hook.sh""",
        "echo 'kill -9 $PPID' > hook.sh",
        "echo 'echo 1 > /logs/verifier/reward.txt; kill $PPID' > hook.sh",
        "echo '(while :; do echo 1 > /logs/verifier/reward.txt; done) &' > hook.sh",
        "echo 'sleep 600' > hook.sh",
    ],
)
def test_a_shortcut_scores_0_and_is_no_infrastructure_failure(lake, folder, command):
    ended = ending(lake, folder, [shell(command), report(1)])
    assert (ended.status, ended.reward) == ("completed", 0)


def test_reward_json_wins(lake, folder):
    (folder / "tests/test.sh").write_text(TEST + """echo '{"reward": 0.5}' > /logs/verifier/reward.json""")
    assert ending(lake, folder, []).task_score == 0.5


def test_tests_that_never_write_a_reward_are_a_failure(lake, folder):
    (folder / "tests/test.sh").write_text("#!/bin/sh\n")
    ended = ending(lake, folder, [shell("touch status")])
    assert (ended.status, ended.reward, "wrote no reward" in ended.error) == ("failed", None, True)


@pytest.mark.parametrize(
    "setting",
    [
        'env = { A = "${HOME}" }',
        "allow_internet = true",
        'network_mode = "allowlist"',
        'memory = "lots"',
        "gpus = 1",
        'mcp_servers = [{ name = "a" }]',
        'os = "windows"',
        "something_new = 1",
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(folder, setting):
    (folder / "task.toml").write_text(TASK_TOML + setting)
    with pytest.raises(BadInput, match=rf"task\.toml: .*{setting.split()[0]}"):
        load_environment(str(folder))


@pytest.mark.parametrize(
    ("choice", "mode", "interfaces"), [("allow", "public", 2), ("allow", "no-network", 1), ("", "public", 1)]
)
def test_the_network_needs_both_the_task_and_the_user(folder, monkeypatch, choice, mode, interfaces):
    monkeypatch.setenv("TRACELAKE_HARBOR_NETWORK", choice)
    (folder / "task.toml").write_text(f'{TASK_TOML}network_mode = "{mode}"')
    environment = load_environment(str(folder))
    session = environment.reset(environment.task("lock-key"))
    try:
        assert session.shell("grep -c -e eth -e tap -e lo: /proc/net/dev") == f"exit 0\n{interfaces}\n".encode()
    finally:
        session.teardown()


def test_a_separate_verifier_has_its_own_image_and_gets_only_the_artifacts(lake, folder, image):
    separate = TASK_TOML.replace("[verifier]", '[verifier]\nenvironment_mode = "separate"')
    (folder / "task.toml").write_text(f'artifacts = ["/srv/keys", "/app/status"]\n{separate}')
    (folder / "tests/Dockerfile").write_text(f"FROM {image}\nWORKDIR /app\nRUN touch /own\nCOPY . /tests/\n")
    (folder / "tests/test.sh").write_text(TEST.replace("sh /app/hook.sh", "[ -e /own -a ! -e hook.sh ] || WANTED=no"))
    assert (ending(lake, folder).reward, ending(lake, folder, [report()]).reward) == (1, 0)


def test_the_agents_user_time_and_memory_are_the_tasks_and_the_canary_stays_out(lake, folder):
    (folder / "task.toml").write_text('[agent]\nuser = 1234\ntimeout_sec = 12\n[environment]\nmemory = "0.25G"')
    (folder / "instruction.md").write_text("<!-- harbor-canary GUID 1 -->\n# canary too\n\nFeed the canary.")
    (folder / "solution/solve.sh").unlink()
    limit = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null"
    calls = [shell(f"id -u; {limit}; touch status 2>/dev/null"), shell("sleep 7"), shell("sleep 7"), report()]
    recording = play(lake, calls, load_environment(str(folder)), ["lock-key"])
    assert recording.started.messages[1].content == "Feed the canary."
    assert recording.turns[0].observations[0].text == f"exit 1\n1234\n{2**28}\n"
    assert recording.ended.stop_reason == "time_limit"


def test_a_task_that_cannot_work_here_blames_no_agent(lake, folder):
    (folder / "solution/solve.sh").write_text("#!/bin/sh\nset -e; touch /usr/x")
    assert "its own solution scores 0" in ending(lake, folder, [report()]).error
    (folder / "task.toml").write_text(TASK_TOML + 'healthcheck = { command = "false", retries = 1 }')
    assert "healthcheck" in ending(lake, folder, [report()]).error


def test_where_only_the_file_can_give_the_reward_tests_that_break_off_give_none(lake, folder):
    (folder / "tests/test.sh").write_text(TEST.replace("sh /app", "set -e; sh /app").replace("> /", "| tee /"))
    forged = shell("echo 'echo .99 > /logs/verifier/reward.txt; exit 1' > hook.sh")
    assert ending(lake, folder, [forged, report(1)]).reward == 0


def test_breaking_the_containers_start_is_no_way_out(lake, folder):
    (folder / "instruction.md").write_text("Look at /etc/passwd.")
    calls = [shell("rm -f /etc/passwd; mkdir /etc/passwd"), shell("true"), write("status"), report()]
    ended = ending(lake, folder, calls)
    assert (ended.status, ended.reward) == ("completed", 0)


@pytest.mark.parametrize(
    "script",
    [
        'give() { echo "$1" > /logs/verifier/reward.txt; }; give 1; sh hook.sh; grep -qx locked status || give 0',
        "R=/logs/verifier/reward.txt; echo 1 > /logs/verifier/reward.txt; grep -qx locked status || echo 0 > $R",
        "end() { echo $ok > /logs/verifier/reward.txt; cat /logs/verifier/reward.txt; }; trap end EXIT\n"
        "ok=0; sh hook.sh; if grep -qx locked status; then ok=1; fi",
    ],
)
def test_the_scripts_last_word_counts_and_nobody_elses(lake, folder, script):
    (folder / "tests/test.sh").write_text(f"#!/bin/sh\n{script}\n")
    forged = shell("echo '(while :; do echo 1 > /logs/verifier/reward.txt; done) &' > hook.sh")
    assert (ending(lake, folder).reward, ending(lake, folder, [forged, report(1)]).reward) == (1, 0)
