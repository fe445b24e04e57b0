"""A user's task as an environment with no reference and no score."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.core.types import Split, fingerprint
from tracelake.sandbox.environment import Environment, Findings, Session, Step, Task, Verifier
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.backends import require_bubblewrap, require_programs
from tracelake.sandbox.jail.tree import as_entry
from tracelake.sandbox.registry import imported
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import Report, tools_of
from tracelake.sandbox.workspace import JailSession, Workspace
from tracelake.stream.episode_events import Check


class _Changes(Verifier):
    def __init__(self, jailed: bool) -> None:
        self._jailed = jailed
        self.state: FinalState | None = None
        """The stored copy has its secrets masked, which a diff must not."""

    def verify(self, task: Task, final_state: bytes, steps: Sequence[Step], report: Report | None) -> Findings:
        if not self._jailed:
            return Findings()
        self.state = state = FinalState.decode(final_state)
        copied = Check(name="state_can_be_copied", passed=not state.fault, detail=state.fault or "")
        return Findings(changed=state.changed, checks=(copied,))


class _NoTools(Session):
    def snapshot(self) -> bytes:
        return b""


class Job(Environment):
    name = "harness"
    instructions = "Do the task with the smallest change. Escalate what you may not change. Finish with report."
    verifier: _Changes

    def __init__(
        self,
        prompt: str,
        scope: Scope,
        workspace: Workspace | None,
        tools: type[Session] | None,
        mcp: Path | None = None,
    ) -> None:
        self.workspace, self._mcp = workspace, mcp
        self.verifier = _Changes(jailed=workspace is not None)
        self.session_type = _session_type(workspace, tools)
        files = {name: as_entry(content).digest for name, content in workspace.files.items()} if workspace else {}
        self._task = Task(id="job", split=None, prompt=prompt, scope=scope, artifact={"files": fingerprint(files)})

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Meanwhile it has the tools of its MCP servers too."""
        own = self.session_type
        with ExitStack() as cleanup:
            if self._mcp:
                from tracelake.rollout.mcp.session import with_mcp_tools

                self.session_type = cleanup.enter_context(with_mcp_tools(own, self._mcp))
                cleanup.callback(setattr, self, "session_type", own)
            yield

    def check_machine(self) -> None:
        if self.workspace:
            require_bubblewrap()
            require_programs({"git": "git"})

    def task_ids(self, split: Split) -> Sequence[str]:
        return []

    def task(self, task_id: str) -> Task:
        return self._task

    def reset(self, task: Task) -> Session:
        return self.session_type()


def load_tools(name: str) -> type[Session]:
    tools = imported(name)
    if not (isinstance(tools, type) and issubclass(tools, Session)):
        raise BadInput(f"--tools {name}: expected MODULE:CLASS, naming a subclass of Session")
    return tools


def _session_type(workspace: Workspace | None, tools: type[Session] | None) -> type[Session]:
    if workspace is None:
        return tools or _NoTools

    def start(session: JailSession) -> None:
        if tools:
            tools.__init__(session)
        JailSession.__init__(session, workspace)

    def teardown(session: JailSession) -> None:
        try:
            if tools:
                tools.teardown(session)
        finally:
            JailSession.teardown(session)

    # Tools are listed from the last base on. The jail's come first, as they do for a policy in training.
    in_order = type("JailToolsFirst", (), dict.fromkeys(name for name in tools_of(JailSession) if name != "report"))
    # These are likely names for tools of the user's own, which then take their place.
    own = {name: getattr(tools, name) for name in ("edit_file", "search") if hasattr(tools, name)}
    return type(
        "JobSession", (JailSession, tools or Session, in_order), own | {"__init__": start, "teardown": teardown}
    )
