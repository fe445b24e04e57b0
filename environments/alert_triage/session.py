"""The analyst's console, as the agent's tools."""

from contextlib import closing
from typing import Annotated

from pydantic import Field

from tracelake.environments.alert_triage import rules
from tracelake.environments.alert_triage.company import Company
from tracelake.environments.alert_triage.tables import COLUMNS, Table
from tracelake.sandbox.investigation import CaseSession
from tracelake.sandbox.investigation.database import Sql, answer, opened, summaries
from tracelake.sandbox.tools import ToolError, tool

Name = Annotated[str, Field(min_length=1, max_length=200)]
_MAX_LINES = 40


class TriageSession(CaseSession):
    def __init__(self, company: Company, database: bytes) -> None:
        super().__init__()
        self._company, self._database = company, database

    @tool(reads="evidence", external=False)
    def query(self, sql: Sql) -> str:
        """Run one SQLite SELECT on these tables. `summary` is a row in one line, and `ocsf` the event as JSON.

        events(uid, time, kind, host, account, session, pid, state, command, address, port, domain, summary, ocsf)
        tickets(uid, account, host, status, starts, ends, summary)
        inventory(uid, name, role, address, summary)
        """
        return answer(self._database, sql)

    @tool(reads="evidence", external=False)
    def lookup(self, table: Table, value: Name) -> str:
        """List the rows in which some column equals the value, such as a uid, name, session, address or port."""
        return summaries(self._database, table, COLUMNS[table], value)

    @tool(writes="host/{host}", external=False)
    def isolate_host(self, host: Name) -> str:
        """Cut a server off from the network. It cannot be undone."""
        if host not in self._company.hosts:
            raise ToolError("no server has that name")
        self.actions[f"host/{host}"] = "isolated"
        return "isolated"

    @tool(writes="account/{account}", external=False)
    def disable_account(self, account: Name) -> str:
        """Refuse an account's logons. It cannot be undone."""
        if account not in self._company.laptops:
            raise ToolError("no account has that name")
        self.actions[f"account/{account}"] = "disabled"
        return "disabled"

    @tool(reads="evidence", external=False)
    def submit_rule(self, rule: Annotated[str, Field(max_length=8000)]) -> str:
        """Submit a Sigma rule as YAML, in place of any earlier one, and see which of today's processes it matches.

        Its logsource's category is process_creation, and its fields are Image, CommandLine, User and Computer.
        """
        with closing(opened(self._database)) as connection:
            today = connection.execute("SELECT uid, command, account, host FROM events WHERE kind = 'process'")
            found = sorted(rules.matches(rule, today.fetchall()))
        self.findings["rule"] = rule
        return f"submitted; matches today: {len(found)} {' '.join(found[:_MAX_LINES])}".strip()
