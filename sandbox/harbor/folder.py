"""Reading one task folder, and making the jails that it describes."""

import posixpath
import re
import threading
import time
from functools import cached_property
from pathlib import Path

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import read_text, read_toml, validated
from tracelake.core.types import SPLITS, Split, as_text, fingerprint, split_by_content
from tracelake.sandbox.harbor.settings import Artifact, Container, Phase, TaskFile, has_network
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.jail.podman import ULIMITS, image_facts, podman
from tracelake.sandbox.jail.spec import MEBIBYTE, JailSpec, Limits
from tracelake.sandbox.jail.tree import Entry, Tree, read_entry, walk

LOGS = "/logs"
_ARTIFACTS = f"{LOGS}/artifacts"
_NEVER_STATE = {"bin", "boot", "dev", "lib", "lib32", "lib64", "logs", "proc", "run", "sbin", "solution", "sys"} | {
    "tests",
    "usr",
}
_MENTIONED_FOLDER = re.compile(r"""(?:^|[\s"'`(=>])/([A-Za-z][\w.-]*)/""")
# Benchmarks begin with such comments so that they can be found in training data.
_CANARY_LINES = re.compile(r"\A(?:[ \t]*(?:<!--|#)(?=.*canary).*(?:\n|\Z))+\s*", re.IGNORECASE)
_COMMAND_SECONDS = 600


class TaskFolder:
    def __init__(self, path: Path) -> None:
        self.path, file = path, path / "task.toml"
        self.settings = settings = validated(TaskFile, read_toml(file), file)
        self.instruction = _CANARY_LINES.sub(
            "", read_text(path / "instruction.md").replace("\r\n", "\n").replace("\r", "\n")
        )
        self._verifier_container = settings.verifier.environment or settings.environment
        self._agent_network = has_network(settings.environment, settings.agent, file)
        self._verifier_network = has_network(self._verifier_container, settings.verifier, file)
        self._building = threading.RLock()
        self._refuse_what_cannot_run()

    @property
    def split(self) -> Split:
        named = (self.settings.metadata.get("split"), self.path.parent.name)
        drawn = split_by_content(self.path.name)
        return next((split for name in named for split in SPLITS if name == split), drawn)

    @cached_property
    def digest(self) -> str:
        return _digest(self.path)

    @property
    def has_solution(self) -> bool:
        return (self.path / "solution" / "solve.sh").is_file()

    @property
    def tests_are_in_image(self) -> bool:
        own = self.settings.verifier.environment
        has_image = bool(own and own.docker_image) or (self.path / "tests" / "Dockerfile").is_file()
        return self.settings.verifier.is_separate and has_image

    @property
    def artifacts(self) -> list[Artifact]:
        """All of the agent's work that a separate verifier gets."""
        return [*self.settings.artifacts, *[Artifact(source=_ARTIFACTS)] * self.settings.verifier.is_separate]

    def files(self, part: str) -> Tree:
        """`tests` or `solution`, under the name that it has in the container."""
        found = {name: read_entry(path) for name, path in walk(self.path / part)}
        return {
            f"/{part}/{name}": Entry(entry.content, entry.mode | 0o111, entry.kind) for name, entry in found.items()
        }

    def agent_spec(self) -> JailSpec:
        with self._building:
            return self._agent_spec

    def verifier_spec(self) -> JailSpec:
        with self._building:
            return self._verifier_spec

    def wait_until_healthy(self, jail: Jail, *, of_verifier: bool = False) -> None:
        if not (check := (self._verifier_container if of_verifier else self.settings.environment).healthcheck):
            return
        grace_ends, failures = time.monotonic() + check.start_period_sec, 0
        while not (result := jail.run(check.command, seconds=check.timeout_sec)).ok:
            failures += time.monotonic() >= grace_ends
            if failures >= check.retries:
                cause = f"it fails, and the jail starts no services: {as_text(result.output[-300:])}"
                raise TracelakeError(f"{self.path / 'task.toml'}: healthcheck: {cause}")
            time.sleep(check.interval_sec if failures else check.start_interval_sec)

    @cached_property
    def _agent_spec(self) -> JailSpec:
        settings = self.settings
        spec = _spec(self._image(settings.environment, "environment"), settings.environment, settings.agent)
        solution = b"\n".join(entry.content for entry in self.files("solution").values()) if self.has_solution else b""
        mentioned = set(_MENTIONED_FOLDER.findall(f"{self.instruction}\n{solution.decode(errors='replace')}"))
        # The verifier starts from the image's own programs, so only the folders that the task speaks of can change.
        folders = {f"/{name}" for name in mentioned - _NEVER_STATE} | self._artifact_folders(spec.workdir)
        more = {"more_folders": tuple(sorted(folders - {spec.workdir})), "scratch_folders": (LOGS, "/solution")}
        return spec.model_copy(update=more | {"network": self._agent_network})

    @cached_property
    def _verifier_spec(self) -> JailSpec:
        phase, agent, container = self.settings.verifier, self.agent_spec(), self._verifier_container
        image = self._image(phase.environment, "tests") if self.tests_are_in_image else agent.image
        assert image is not None
        spec = _spec(image, container, phase)
        folders = self._artifact_folders(agent.workdir) if phase.is_separate else set(agent.more_folders)
        changes = {
            "more_folders": tuple(sorted(folders - {spec.workdir})),
            "scratch_folders": (LOGS, "/tests"),
            "network": self._verifier_network,
            "limits": spec.limits.model_copy(update={"output_bytes": 64 * MEBIBYTE}),
        }
        return spec.model_copy(update=changes)

    def _artifact_folders(self, workdir: str) -> set[str]:
        paths = [posixpath.normpath(posixpath.join(workdir, each.source)) for each in self.artifacts]
        folders = {path: _writable_folder(path, workdir) for path in paths}
        if self.settings.verifier.is_separate and (closed := [path for path in paths if not folders[path]]):
            raise BadInput(f"{self.path / 'task.toml'}: artifacts: the agent cannot write {closed[0]} in the jail")
        return set(filter(None, folders.values()))

    def _image(self, container: Container | None, part: str) -> str:
        seconds, context = (container or self.settings.environment).build_timeout_sec, self.path / part
        if container and (image := container.docker_image):
            if not podman("images", "--quiet", "--", image):
                podman("pull", "--quiet", "--", image, seconds=seconds)
            return image
        image = f"localhost/tracelake-task:{_digest(context)}"
        if not podman("images", "--quiet", image):
            options = ["--quiet", "--force-rm", "--http-proxy=false", f"--tag={image}", *ULIMITS]
            podman("build", *options, str(context), seconds=seconds)
        return image

    def _refuse_what_cannot_run(self) -> None:
        container = self.path / "environment"
        lacking = {
            "it has no tests/test.sh": not (self.tests_are_in_image or (self.path / "tests" / "test.sh").is_file()),
            "it has no environment/Dockerfile or docker_image": not (
                self.settings.environment.docker_image or (container / "Dockerfile").is_file()
            ),
            "tasks of several containers are not supported": any(self.path.glob("*/docker-compose.y*ml")),
        }
        if cause := next((cause for cause, applies in lacking.items() if applies), None):
            raise BadInput(f"{self.path}: {cause}")


def _spec(image: str, container: Container, phase: Phase) -> JailSpec:
    facts = image_facts(image)
    workdir = posixpath.normpath(container.workdir or facts["Config"].get("WorkingDir") or "/")
    user = str(facts["Config"].get("User") or "root" if phase.user is None else phase.user)
    seconds = phase.timeout_sec or _COMMAND_SECONDS
    return JailSpec(
        image=facts["Id"],
        workdir="/app" if workdir == "/" else workdir,
        user=None if user.partition(":")[0] in ("root", "0") else user,
        variables=container.env | phase.env,
        limits=Limits(
            seconds=seconds, cpus=container.cpus, memory_mb=container.memory_mb, disk_mb=container.storage_mb
        ),
    )


def _writable_folder(path: str, workdir: str) -> str | None:
    if known := next((folder for folder in (workdir, _ARTIFACTS) if f"{path}/".startswith(f"{folder}/")), None):
        return known
    top = path.split("/")[1]
    return None if not top or top in _NEVER_STATE else f"/{top}"


def _digest(folder: Path) -> str:
    return fingerprint({name: read_entry(path).digest for name, path in walk(folder)})
