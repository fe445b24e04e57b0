"""What a task asks of its jail."""

from pydantic import Field, PositiveFloat, PositiveInt

from tracelake.core.types import Settings

WORKSPACE = "/workspace"
SUPPORT = "/opt/task"
"""Read-only to the agent. Its `bin` is on the PATH."""
MEBIBYTE = 2**20


class Limits(Settings):
    seconds: PositiveFloat = 60
    """For one command."""
    memory_mb: int = Field(default=1024, ge=16)
    cpus: PositiveFloat | None = None
    """Podman's only."""
    processes: int = Field(default=128, ge=8)
    disk_mb: PositiveInt = 256
    files: PositiveInt = 20_000
    output_bytes: PositiveInt = MEBIBYTE


class JailSpec(Settings):
    image: str | None = None
    """With an image the jail is Podman's. Without, it is bubblewrap's and has the host's system programs."""
    workdir: str = WORKSPACE
    more_folders: tuple[str, ...] = ()
    """Writable, and part of the final state as `workdir` is."""
    scratch_folders: tuple[str, ...] = ()
    """Writable, and like /tmp no part of the final state."""
    user: str | None = None
    """Who runs the commands under Podman, if not root."""
    network: bool = False
    """Whether Podman gives them its default network."""
    variables: dict[str, str] = {}  # noqa: RUF012
    limits: Limits = Limits()

    @property
    def state_folders(self) -> tuple[str, ...]:
        return (self.workdir, *self.more_folders)

    @property
    def writable_folders(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.state_folders, "/tmp", *self.scratch_folders)))

    def name_of(self, path: str) -> str:
        """What scopes and trees call an absolute path: inside `workdir` it is relative."""
        return "." if path == self.workdir else path.removeprefix(f"{self.workdir}/")
