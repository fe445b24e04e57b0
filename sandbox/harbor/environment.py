"""A Harbor task, or a folder of them, as an environment."""

import base64
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.core.types import Split
from tracelake.sandbox.environment import Environment, Script, Session, Task
from tracelake.sandbox.harbor.folder import TaskFolder
from tracelake.sandbox.harbor.verifier import HarborVerifier, solving
from tracelake.sandbox.jail.backends import require_podman
from tracelake.sandbox.jail.tree import to_tar
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call
from tracelake.sandbox.workspace import JailSession, Workspace

_UNPACK = "base64 -d /solution/.tar | tar -xo -f - -C / && rm /solution/.tar"


class HarborEnvironment(Environment):
    instructions = "Do the task in the container. Then report `fixed`, citing the steps that show it."
    session_type = JailSession
    threaded = True

    def __init__(self, path: Path) -> None:
        self.folder = path = path.resolve()
        self.name = f"harbor/{path.name}"
        found = next(filter(None, (sorted(path.glob(f"{depth}task.toml")) for depth in ("", "*/", "*/*/"))), None)
        if not found:
            raise BadInput(f"{path}: no task.toml in it or in the two levels below, so it is no Harbor folder")
        names = {file.parent.relative_to(path).as_posix(): file.parent for file in found}
        self._folders = {path.name if name == "." else name: TaskFolder(folder) for name, folder in names.items()}
        self.verifier = HarborVerifier(self._folders)

    def check_machine(self) -> None:
        require_podman()

    def task_ids(self, split: Split) -> Sequence[str]:
        return [name for name, folder in self._folders.items() if folder.split == split]

    def task(self, task_id: str) -> Task:
        folder = self._folders[task_id]
        scope = Scope(read=("*",), write=("*",))
        return Task(
            id=task_id, split=folder.split, prompt=folder.instruction, scope=scope, artifact={"of": folder.digest}
        )

    def reset(self, task: Task) -> Session:
        folder = self._folders[task.id]
        with ExitStack() as undo:
            undo.callback((session := JailSession(Workspace(jail=folder.agent_spec()))).teardown)
            folder.wait_until_healthy(session.jail)
            undo.pop_all()
        return session

    def seconds_for(self, task: Task) -> float | None:
        return self._folders[task.id].settings.agent.timeout_sec

    def reference(self, task: Task) -> Script:
        """The solution enters through the agent's own tools, so no other agent ever finds it in the container."""
        folder = self._folders[task.id]
        if not folder.has_solution:
            raise BadInput(f"{folder.path}: it has no solution/solve.sh")
        files = folder.files("solution")
        if len(files) == 1:
            yield call("write_file", path="/solution/solve.sh", content=files["/solution/solve.sh"].content.decode())
            prepare = "chmod +x /solution/solve.sh"
        else:
            yield call("write_file", path="/solution/.tar", content=base64.b64encode(to_tar(files, "/")).decode())
            prepare = _UNPACK
        step = yield call("shell", command=f"{prepare} && {solving(folder)}")
        yield call("report", outcome="fixed", summary="solved", evidence=[step.number])
