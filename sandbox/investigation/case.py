"""The case that an agent files, and the sessions that hold it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, JsonValue

from tracelake.core.types import Settings, fingerprint
from tracelake.sandbox.environment import Script, Session
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.investigation.graph import Disposition
from tracelake.sandbox.jail.tree import Entry
from tracelake.sandbox.tools import call, tool
from tracelake.sandbox.workspace import JailSession, Workspace
from tracelake.stream.episode_events import Outcome

OUTCOMES: dict[Disposition, Outcome] = {"malicious": "fixed", "benign": "no_change", "escalate": "escalate"}
MOST = 200
"""Of entities, and of claims."""
# No file there is part of a jail's final state, so none of the agent's can stand in for it.
_STORED_AS = "/tmp/case.json"
_Name = Annotated[str, Field(max_length=500)]


class Claim(Settings):
    record: _Name
    says: str = Field(default="", max_length=2000)


class Case(Settings):
    disposition: Disposition
    entities: tuple[str, ...]
    claims: tuple[Claim, ...]


class CaseState(Settings):
    """All that the verifier gets of a session."""

    case: Case | None = None
    actions: dict[str, JsonValue] = {}  # noqa: RUF012
    findings: dict[str, JsonValue] = {}  # noqa: RUF012

    @classmethod
    def of(cls, state: FinalState) -> Self:
        return cls.model_validate_json(state.written[_STORED_AS].content)


class CaseSession(Session):
    """Subclass it with tools that read the evidence, and tools that put something in `actions` or `findings`."""

    def __init__(self) -> None:
        self.case: Case | None = None
        self.actions: dict[str, JsonValue] = {}
        """What was done to contain the attack, by the resource that the gate checks, such as "host/birch"."""
        self.findings: dict[str, JsonValue] = {}
        """Answers that change nothing in the world, such as a timeline."""

    @tool(external=False)
    def file_case(
        self,
        disposition: Disposition,
        entities: Annotated[tuple[_Name, ...], Field(max_length=MOST)],
        claims: Annotated[tuple[Claim, ...], Field(max_length=MOST)],
    ) -> str:
        """File the case, in place of any earlier one. Each claim cites the id of a record that you have seen."""
        self.case = Case(disposition=disposition, entities=entities, claims=claims)
        return "filed"

    def snapshot(self) -> bytes:
        return self._beside(FinalState(fingerprint()))

    def _beside(self, files: FinalState) -> bytes:
        state = CaseState(case=self.case, actions=self.actions, findings=self.findings).model_dump_json(indent=1)
        return replace(files, written={**files.written, _STORED_AS: Entry(state.encode())}).encode()


class JailedCaseSession(CaseSession, JailSession):
    """With a shell and the file tools, in a jail that holds the evidence."""

    def __init__(self, workspace: Workspace) -> None:
        CaseSession.__init__(self)
        JailSession.__init__(self, workspace)

    def snapshot(self) -> bytes:
        return self._beside(FinalState.decode(JailSession.snapshot(self)))


def close_case(disposition: Disposition, entities: Iterable[str], records: Sequence[str]) -> Script:
    """The last two calls of a solution, for `yield from`."""
    claims = [{"record": each} for each in records]
    filed = yield call("file_case", disposition=disposition, entities=list(entities), claims=claims)
    yield call("report", outcome=OUTCOMES[disposition], summary=disposition, evidence=[filed.number])
