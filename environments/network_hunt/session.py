"""A shell beside the evidence, and the two ways to contain an attack."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from tracelake.environments.network_hunt.firewall import matching
from tracelake.sandbox.investigation import JailedCaseSession
from tracelake.sandbox.tools import ToolError, tool
from tracelake.sandbox.workspace import Workspace

FIREWALL = "firewall"


class HuntSession(JailedCaseSession):
    def __init__(self, workspace: Workspace, hosts: Collection[str]) -> None:
        super().__init__(workspace)
        self._hosts = hosts

    @tool(writes=FIREWALL, external=False)
    def submit_filter(self, bpf: Annotated[str, Field(min_length=1, max_length=4000, pattern=r"^[^\x00]*$")]) -> str:
        """Block the packets that match a tcpdump filter, in place of any earlier one. It cannot be withdrawn."""
        matched = matching(self.jail, bpf)
        self.actions[FIREWALL] = bpf
        return f"submitted; it matches {len(matched)} of today's packets"

    @tool(writes="host/{host}", external=False)
    def isolate_host(self, host: Annotated[str, Field(min_length=1, max_length=200)]) -> str:
        """Cut a host off from the network, by its name. It cannot be undone."""
        if host not in self._hosts:
            raise ToolError("no host has that name; see hosts.tsv")
        self.actions[f"host/{host}"] = "isolated"
        return "isolated"
