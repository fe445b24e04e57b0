import gc
import json
import multiprocessing
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import forking
import pytest
from hypothesis import HealthCheck, settings
from object_store import s3_server
from toy_environment import Toy, ToyVerifier

from tracelake.ingest.lakes import open_lake
from tracelake.sandbox.environment import Verdict
from tracelake.sandbox.jail.podman import ULIMITS, podman
from tracelake.sandbox.tools import call
from tracelake.stream.home import Home, Locations
from tracelake.stream.log.broker import Broker

for variable in [name for name in os.environ if name.startswith("TRACELAKE_")]:
    del os.environ[variable]
# No test may reach a real store, or ask a cloud for credentials.
for variable in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[variable]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull)
# Nor may an agent library report its use.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "FASTMCP_CHECK_FOR_UPDATES": "off"}
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Importing the libraries makes millions of objects, and next to no garbage.
gc.set_threshold(50_000)
forking.start_server()
multiprocessing.set_executable(forking.PYTHON)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Parallel test processes share one broker and one S3 server."""
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        config.add_cleanup((cleanup := ExitStack()).close)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        os.environ["SHARED_BROKER"] = cleanup.enter_context(Broker(folder / "broker", port=0)).address
        os.environ["SHARED_S3"] = json.dumps(cleanup.enter_context(s3_server(folder)))


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Walking all that is imported would take a quarter of each toy run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    if address := os.environ.get("SHARED_BROKER"):
        yield SimpleNamespace(address=address)
        return
    with Broker(tmp_path_factory.mktemp("broker"), port=0) as running:
        yield running


@pytest.fixture(scope="session")
def s3_variables(tmp_path_factory):
    if variables := os.environ.get("SHARED_S3"):
        yield json.loads(variables)
        return
    with s3_server(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def bucket(s3_variables, monkeypatch):
    """A prefix of the test's own."""
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://traces/{os.urandom(4).hex()}"


@pytest.fixture
def lake(tmp_path):
    # Characters that a URI, a glob or a shell would read in their own way.
    with Home(tmp_path / "it's é? 50%") as home:
        yield open_lake(home)


@pytest.fixture(params=["embedded", "kafka"])
def any_lake(request, lake):
    """A lake on each of the two logs."""
    if request.param == "kafka":
        lake.home.remember(Locations(kafka=request.getfixturevalue("broker").address))
    return lake


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """Built here from the host's static BusyBox, so that no registry is needed."""
    context = tmp_path_factory.mktemp("image")
    shutil.copy(shutil.which("busybox"), context)
    (context / "Dockerfile").write_text(
        'FROM scratch\nCOPY busybox /bin/busybox\nRUN ["/bin/busybox", "--install", "-s", "/bin"]\nENV PATH=/bin\n'
    )
    podman("build", "--quiet", "--tag=localhost/tracelake-test", *ULIMITS, str(context))
    return "localhost/tracelake-test"


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """A checkpoint that writes the toy task's answer as often as a wrong one."""
    from running import folder_of, run

    def either_answer(_, task):
        yield call("put", path="work/answer", text="done" if int(task.id[-1]) % 2 else "lost")
        yield call("report", outcome="fixed", summary="ok", evidence=[1])

    with Home(tmp_path_factory.mktemp("toy-model")) as home, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Toy, "reference", either_answer)
        patch.setattr(ToyVerifier, "verify", lambda *_: Verdict(task_score=1, evidence_score=1))
        run(
            open_lake(home),
            "stages=sft",
            "sft.demonstrations=64",
            "sft.batch_size=16",
            "sft.final_learning_rate_share=0.2",
        )
        return folder_of(open_lake(home))


@pytest.fixture(scope="module")
def no_quality_suites():
    """They take longer than a toy run does. `audit` still applies them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tracelake.training.run.quality_faults", lambda *_: [])
        yield
