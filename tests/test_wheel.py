"""What a user installs, in clean virtual environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
PACKAGES = [marker.parent.name for marker in ROOT.glob("*/py.typed")]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A git repository of the working tree, and a wheel built from it."""
    folder = tmp_path_factory.mktemp("project")
    for name in (*PACKAGES, "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    subprocess.run([*UV, "build", "--wheel"], cwd=folder, check=True)
    return folder


def install(folder, requirement):
    subprocess.run([*UV, "venv", "--allow-existing", "--python", sys.executable, folder / "venv"], check=True)
    options = ["--python", folder / "venv" / "bin" / "python", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*UV, "pip", "install", *options, requirement], check=True)
    lend_bytecode(next(folder.glob("venv/lib/*/site-packages")))


def lend_bytecode(libraries):
    """Compiling them would take most of the test. Python uses a file only if its source has the same time and size."""
    ours = Path(pytest.__file__).parents[1]
    for package in (each for each in libraries.iterdir() if each.name != "tracelake"):
        for file in (ours / package.name).rglob("*.pyc"):
            if (link := libraries / file.relative_to(ours)).parents[1].is_dir() and not link.exists():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(file)


def installed(folder, *words, exits=0):
    done = subprocess.run(
        ["venv/bin/tracelake", *words, "--json"], cwd=folder, env=CLEAN, capture_output=True, text=True
    )
    assert done.returncode == exits and "leaked" not in done.stderr, done.stderr
    return done.stderr if exits else json.loads(done.stdout)


def test_the_wheel_holds_every_packages_files_and_no_test(project):
    files = (path for name in PACKAGES for path in (project / name).rglob("*") if path.is_file())
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == {"tracelake/" + str(path.relative_to(project)).removeprefix("tracelake/") for path in files}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_needs_no_torch_and_the_extra_trains(project, tmp_path, source):
    place = next(project.glob("dist/*.whl")).as_uri() if source == "wheel" else f"git+{project.as_uri()}"
    install(tmp_path, f"tracelake @ {place}")
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    episode = installed(tmp_path, "env", "play", "access-policy", "--task", "test-0", "--reference")
    assert installed(tmp_path, "import", ROOT / "examples" / "traces")["episodes"] == 5
    assert installed(tmp_path, "sql", "SELECT count(*) AS n FROM episodes WHERE success") == [{"n": 4}]
    assert installed(tmp_path, "show", episode["episode_id"])["episode"]["success"]
    assert installed(tmp_path, "status")["bytes"]["log"]
    command = ["venv/bin/tracelake", "serve", "--port=0", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, env=CLEAN, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            for path, words in {
                f"episodes/{episode['episode_id']}": b"Final diff",
                "static/live.js": b"EventSource",
            }.items():
                with urllib.request.urlopen(f"{url}/{path}") as reply:
                    assert words in reply.read()
        finally:
            server.terminate()
    assert "the extra `learn`" in installed(tmp_path, "run", "quickstart", exits=2)
    # The two sources give the same files.
    if source == "wheel":
        install(tmp_path, f"tracelake[learn] @ {place}")
        short = ["sft.demonstrations=16", "sft.updates=1", "sft.steps_per_update=2", "rl.updates=1", "rl.batch_size=8"]
        short += ["evaluation.tasks=2", "budget.turns=2", "stages=sft,rl,evaluation", "threads=1"]
        assert installed(tmp_path, "run", "quickstart", *(f"--set={each}" for each in short))["status"] == "completed"
