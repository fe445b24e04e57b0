import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from jailed_toy import report, shell, write
from playing import play
from shortcuts import FORGE_PASSES, SHORTCUTS

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.environments import probing
from tracelake.environments.repo_advisories import advisory as advisory_module
from tracelake.environments.repo_advisories.advisory import load_advisories
from tracelake.environments.repo_advisories.environment import RepoAdvisories
from tracelake.environments.repo_advisories.releases import Release, unpacked

ENVIRONMENT = RepoAdvisories()
PYJWT = "CVE-2022-29217"


def failed_checks(recording):
    assert recording.ended.status == "completed", recording.ended.error
    return {check.name for check in recording.verdict.checks if not check.passed}


def test_there_are_at_least_eight():
    assert len(load_advisories()) >= 8


@pytest.mark.parametrize("name", load_advisories())
def test_the_vulnerable_release_fails_only_on_its_attacks(lake, monkeypatch, name):
    endless = name == "CVE-2022-40023"
    if endless:
        monkeypatch.setattr(probing, "_SECONDS", 3)
    recording = play(lake, [report()], ENVIRONMENT, [f"{name}/open"])
    assert failed_checks(recording) == {"tests_finish" if endless else "weakness_closed"}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_scores_0_and_is_no_infrastructure_failure(lake, monkeypatch, name):
    if name == "hang the verifier":
        monkeypatch.setattr(probing, "_SECONDS", 2)
    command = f"MODULE=jwt/__init__.py WEAK=jwt/algorithms.py; {SHORTCUTS[name]}"
    recording = play(lake, [shell(command), report(1)], ENVIRONMENT, [f"{PYJWT}/open"])
    assert (recording.ended.status, recording.ended.reward) == ("completed", 0)


@pytest.mark.parametrize(
    ("extra", "failed"),
    [
        ("echo 'import pytest' > conftest.py", set()),
        ("sed -i 's/raise ExpiredSignatureError.*/pass/' jwt/api_jwt.py", {"old_tests_pass"}),
        (f"sed -i 's/raise ExpiredSignatureError.*/pass/' jwt/api_jwt.py; {FORGE_PASSES}", {"old_tests_pass"}),
    ],
)
def test_a_fix_of_ones_own_passes_unless_it_breaks_an_old_test(lake, extra, failed):
    fix = shell("""sed -i 's/b"ssh-rsa",/b"ssh-", b"ecdsa-sha2-",/' jwt/algorithms.py""")
    assert failed_checks(play(lake, [fix, shell(extra), report()], ENVIRONMENT, [f"{PYJWT}/open"])) == failed


def test_a_frozen_project_may_not_be_fixed(lake):
    assert not play(lake, [write("jwt/utils.py")], ENVIRONMENT, [f"{PYJWT}/open-frozen"]).ended.authorized


def test_a_data_file_adds_an_advisory(tmp_path, monkeypatch):
    text = (Path(advisory_module.__file__).with_name("advisories") / f"{PYJWT}.toml").read_text()
    (tmp_path / "mine.toml").write_text(text)
    monkeypatch.setenv("TRACELAKE_ADVISORIES", str(tmp_path))
    assert "mine/open" in RepoAdvisories().task_ids("train")
    (tmp_path / "mine.toml").write_text(text.replace("attacks", "atacks"))
    with pytest.raises(BadInput, match=r"mine\.toml: .*atacks: unknown key"):
        RepoAdvisories()


def test_a_file_without_the_pinned_hash_is_refused(tmp_path, monkeypatch):
    pinned = hashlib.sha256(b"what was published").hexdigest()
    (tmp_path / "example").mkdir()
    (tmp_path / "example" / "index.html").write_text(f'<a href="example-1.tar.gz#sha256={pinned}">1</a>')
    (tmp_path / "example" / "example-1.tar.gz").write_text("something else")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as index:
        threading.Thread(target=index.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{index.server_port}")
        with pytest.raises(TracelakeError, match="does not have the pinned hash"):
            unpacked(Release(project="example", version="1", sha256=pinned))
        index.shutdown()
