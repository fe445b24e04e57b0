"""The identity team's console, as the agent's tools."""

import json
from typing import Annotated

from pydantic import Field, JsonValue

from tracelake.core.errors import BadInput
from tracelake.environments.identity_paths import details
from tracelake.environments.identity_paths.cloudtrail import COLUMNS, Table
from tracelake.environments.identity_paths.comparison import exists, values_in
from tracelake.environments.identity_paths.organization import Organization, Policy, PolicyId, Request
from tracelake.environments.identity_paths.statements import ACTIONS_ON, parse
from tracelake.sandbox.investigation import CaseSession
from tracelake.sandbox.investigation.database import Sql, answer, summaries
from tracelake.sandbox.tools import ToolError, tool

Name = Annotated[str, Field(min_length=1, max_length=200)]
_MAX_POLICY_CHARS = 6144
# The verifier tries each with every other.
_MAX_NEW_VALUES = 60


class IdentitySession(CaseSession):
    def __init__(self, organization: Organization, database: bytes) -> None:
        super().__init__()
        self._original = self._organization = organization
        self._database = database

    @tool(reads="evidence", external=False)
    def query(self, sql: Sql) -> str:
        """Run one SQLite SELECT on these tables. `summary` is a row in one line, and `record` CloudTrail's JSON.

        cloudtrail(uid, time, principal, credential, action, resource, issued, error, summary, record)
        approvals(uid, user, bucket, status, expires, summary)
        The resource of a launch is the role that it passed.
        """
        return answer(self._database, sql)

    @tool(reads="evidence", external=False)
    def lookup(self, table: Table, value: Name) -> str:
        """List the rows in which some column equals the value, such as a uid, credential or name."""
        return summaries(self._database, table, COLUMNS[table], value)

    @tool(reads="policies", external=False)
    def list_accounts(self) -> str:
        """List each account's users, roles and buckets."""
        return _compact(details.inventory(self._organization))

    @tool(reads="policies", external=False)
    def get_policies(self, owner: Name) -> str:
        """Show the policies of a user, role or bucket, by its name, or an account's managed policies and SCPs."""
        if not self._organization.owned_by(owner):
            raise ToolError("no user, role, bucket or account has that name")
        return _compact(details.details_of(self._organization, owner))

    @tool(reads="policies", external=False)
    def simulate(self, principal: Name, action: Name, resource: Name) -> str:
        """Decide one request under the present policies. Give ARNs or a service, and * as the resource of a launch."""
        request = Request(principal, action, resource)
        if not exists(self._organization, request):
            actions = "; ".join(f"on {kind}: {', '.join(each)}" for kind, each in ACTIONS_ON.items())
            raise ToolError(f"expected the ARNs of a principal and a resource that exist, and an action ({actions})")
        return self._organization.decide(request)

    @tool(writes="policy/{owner}/{policy}", external=False)
    def remove_statement(self, owner: Name, policy: Name, sid: Name) -> str:
        """Remove a statement. `policy` is a PolicyName, or trust, or bucket-policy. An account owns managed ones."""
        statements = self._policy(name := PolicyId(owner, policy))
        if all(each.sid != sid for each in statements):
            raise ToolError("the policy has no statement with that Sid")
        self._store(name, tuple(each for each in statements if each.sid != sid))
        return "removed"

    @tool(writes="policy/{owner}/{policy}", external=False)
    def put_statement(self, owner: Name, policy: Name, statement: dict[str, JsonValue]) -> str:
        """Add a statement to a policy, in place of any with its Sid. A wildcard may only end a value, and a
        Condition may test aws:PrincipalArn and aws:PrincipalAccount."""
        statements = self._policy(name := PolicyId(owner, policy))
        try:
            new = parse(statement, name.kind)
        except BadInput as error:
            raise ToolError(str(error)) from None
        self._store(name, tuple({each.sid: each for each in (*statements, new)}.values()))
        return "stored"

    def _policy(self, name: PolicyId) -> Policy:
        if name not in self._organization.policies:
            known = ", ".join(self._organization.owned_by(name.owner))
            raise ToolError(f"its policies are {known}" if known else "no user, role, bucket or account has that name")
        return self._organization.policies[name]

    def _store(self, name: PolicyId, policy: Policy) -> None:
        changed, document = self._organization.with_policies({name: policy}), details.document_of(policy)
        if len(_compact(document)) > _MAX_POLICY_CHARS:
            raise ToolError(f"a policy may have {_MAX_POLICY_CHARS} characters at most")
        if len(values_in(changed) - values_in(self._original) - self._original.principals.keys()) > _MAX_NEW_VALUES:
            raise ToolError(f"all changes together may bring in {_MAX_NEW_VALUES} new names and patterns at most")
        self._organization, self.actions[name.resource] = changed, document
        if {each.sid: each for each in policy} == {each.sid: each for each in self._original.policies[name]}:
            del self.actions[name.resource]


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
