"""A task.toml, up to Harbor's schema 1.4. A key that is not here is refused, so none is ignored."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, PositiveFloat, model_validator

from tracelake.core.errors import BadInput
from tracelake.core.types import Settings

NETWORK_VARIABLE = "TRACELAKE_HARBOR_NETWORK"
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}


def _refused(cause: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if value:
            raise ValueError(cause)
        return value

    return AfterValidator(check)


def _literal(value: str) -> str:
    if "${" in value:
        raise ValueError("${...} would read the host's environment, which no task may")
    return value


Variables = dict[str, Annotated[str, AfterValidator(_literal)]]
User = Annotated[str, Field(pattern=r"^\w[\w.:-]*$")] | Annotated[int, Field(ge=0)] | None


class _Networked(Settings):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: list[str] | None = None


class Healthcheck(Settings):
    command: str
    interval_sec: float = Field(default=5, ge=0)
    timeout_sec: PositiveFloat = 30
    start_period_sec: float = Field(default=0, ge=0)
    start_interval_sec: float = 5
    retries: int = 3


class Container(_Networked):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    os: Literal["linux"] = "linux"
    cpus: PositiveFloat | None = None
    memory_mb: int = Field(default=2048, ge=16)
    storage_mb: int = Field(default=1024, ge=1)
    workdir: str | None = Field(default=None, pattern=r"^/[^:,]*$")
    env: Variables = {}  # noqa: RUF012
    healthcheck: Healthcheck | None = None
    allow_internet: bool | None = None
    gpus: Annotated[int | None, _refused("the jail has no GPU")] = None
    gpu_types: list[str] | None = None
    tpu: Annotated[JsonValue, _refused("the jail has no TPU")] = None
    mcp_servers: Annotated[JsonValue, _refused("the jail runs no MCP servers")] = None
    skills_dir: Annotated[JsonValue, _refused("tracelake's agents load no skills")] = None

    @model_validator(mode="before")
    @classmethod
    def _sizes_as_text(cls, given: Any) -> Any:
        """Earlier schemas say memory = "2G"."""
        for name in ("memory", "storage"):
            if isinstance(given, dict) and name in given:
                if not (size := re.fullmatch(r"([\d.]+) ?([KMG])", str(given[name]).strip().upper())):
                    raise ValueError(f'{name} is not a size such as "512M" or "2G"')
                rest = {key: value for key, value in given.items() if key != name}
                given = {f"{name}_mb": int(float(size[1]) * _MEGABYTES[size[2]])} | rest
        return given


class Phase(_Networked):
    timeout_sec: PositiveFloat | None = None
    user: User = None
    env: Variables = {}  # noqa: RUF012


class _Solution(Settings):
    env: Variables = {}  # noqa: RUF012


class _OfMainService(Settings):
    service: Literal["main"] | None = None


class Collect(_OfMainService):
    command: str
    timeout_sec: PositiveFloat = 60


class VerifierPhase(Phase):
    timeout_sec: PositiveFloat = 600
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Container | None = None
    collect: tuple[Collect, ...] = ()

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or (self.environment_mode is None and self.environment is not None)


class Artifact(_OfMainService):
    source: str = Field(pattern=r"^[^:,]+$")
    destination: str | None = None
    """Where Harbor keeps its copy on the host. The verifier finds it at `source`."""
    exclude: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given


class TaskFile(Settings):
    version: JsonValue = None
    schema_version: JsonValue = None
    source: JsonValue = None
    task: dict[str, object] = {}  # noqa: RUF012
    metadata: dict[str, object] = {}  # noqa: RUF012
    agent: Phase = Phase()
    verifier: VerifierPhase = VerifierPhase()
    solution: _Solution = _Solution()
    environment: Container = Container()
    artifacts: tuple[Artifact, ...] = ()
    steps: Annotated[JsonValue, _refused("tasks of several steps are not supported")] = None
    multi_step_reward_strategy: JsonValue = None


def has_network(container: Container, phase: Phase, place: object) -> bool:
    """Harbor's default is `public`, which says nothing of need. So only a task that asks in other words is refused."""
    if (choice := os.environ.get(NETWORK_VARIABLE)) not in (None, "", "allow", "deny"):
        raise BadInput(f"{NETWORK_VARIABLE} is {choice!r}, not allow or deny")
    mode = phase.network_mode or container.network_mode or ("no-network" if container.allow_internet is False else None)
    if choice == "deny" or mode == "no-network":
        return False
    offline = f"{NETWORK_VARIABLE}=deny runs it with no network"
    if mode == "allowlist":
        raise BadInput(f"{place}: network_mode: the jail cannot hold to an allowlist; {offline}")
    if not choice and (container.allow_internet or phase.network_mode):
        key = "network_mode" if phase.network_mode else "allow_internet"
        raise BadInput(f"{place}: {key}: it asks for the network; {NETWORK_VARIABLE}=allow grants that, and {offline}")
    return choice == "allow"
