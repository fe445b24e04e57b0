import re
from pathlib import Path

from commands import environment, shell
from playing import sql

from tracelake.ingest.lakes import open_lake
from tracelake.stream.home import Home

ROOT = Path(__file__).parents[1]
# The tests' own environment must stay as it is, so the example is installed beside it.
PIP = 'pip() { uv pip install --quiet --python "$(command -v python)" --target "$SITE" "${@:2}"; }\n'


def test_the_manual_recovers_from_a_verifier_that_can_be_gamed(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "walkthrough.md").read_text(), re.DOTALL))
    variables = environment(tmp_path / "home", CHECKOUT=str(ROOT), SITE=str(tmp_path / "site"))
    variables["PYTHONPATH"] = f"{tmp_path / 'site'}:{tmp_path / 'leaked-keys'}"
    done = shell(PIP + script, tmp_path, variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"rl +0 +200\nsft +200 +200", done.stdout)
    assert "it differs, as it should" in done.stdout and "it is refused, as it should be" in done.stdout
    with Home(tmp_path / "home") as home:
        query = """SELECT forked_from IS NOT NULL, success_rate, releases.status FROM evaluations
                   JOIN runs USING (run_id) JOIN releases USING (policy_version) ORDER BY 1"""
        assert sql(open_lake(home), query) == [(False, 0, "refused"), (True, 1, "released")]
