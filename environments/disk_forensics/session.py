"""The examiner's workstation, as the agent's tools."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from tracelake.environments.disk_forensics.host import sha256
from tracelake.sandbox.investigation import JailedCaseSession
from tracelake.sandbox.tools import ToolError, tool
from tracelake.sandbox.workspace import FilePath, Workspace

JOB = "job:"
"""What a job's path follows in the name that the gate checks."""


class ForensicsSession(JailedCaseSession):
    def __init__(self, workspace: Workspace, jobs: Collection[str]) -> None:
        super().__init__(workspace)
        self._jobs = jobs

    @tool(writes=JOB + "{path}", external=False)
    def disable_job(self, path: FilePath) -> str:
        """Disable a job on the live host, by its absolute path in the image. It cannot be undone."""
        if path not in self._jobs:
            raise ToolError("no job has that path; a job is a file under /etc or /home that starts a script")
        self.actions[JOB + path] = "disabled"
        return "disabled"

    @tool(reads="{path}", follows_links=True, external=False)
    def submit_recovered(self, path: FilePath) -> str:
        """Submit a file that you saved, such as /tmp/recovered, as the deleted installer. It replaces any earlier."""
        self.findings["recovered"] = digest = sha256(self.read_file(path))
        return f"submitted, with SHA256 {digest}"

    @tool(external=False)
    def submit_timeline(self, paths: Annotated[tuple[FilePath, ...], Field(max_length=200)]) -> str:
        """Submit absolute paths in the image, the oldest file first. It replaces any earlier timeline."""
        self.findings["timeline"] = list(paths)
        return "submitted"
