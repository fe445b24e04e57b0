"""The machines of a home."""

from datetime import datetime
from typing import TYPE_CHECKING

from tracelake.api.reader import Reader
from tracelake.core.errors import BadInput, required_reason
from tracelake.fleet.machines import Revoked, machines, revoke
from tracelake.lakehouse.query import Row

if TYPE_CHECKING:
    from tracelake.stream.control_events import MachineAdmitted


class Machines(Reader):
    def invite_machines(
        self, count: int = 1, seconds: float = 900, *, learner: bool = False
    ) -> "list[MachineAdmitted]":
        """Gives `note` the command that joins a machine, and returns those that ran it in time."""
        from tracelake.fleet.joining import invite

        with self._writing():
            return invite(self.home, count, seconds, self._note, learner=learner)

    def machines(self) -> list[Row]:
        return machines(self._reading())

    def revoke_machine(self, machine: str, reason: str, since: datetime | None = None) -> Revoked:
        """Of what its key signed, only that counts which the log had before `since`. By default, that is now."""
        if since and since.tzinfo is None:
            raise BadInput("--since: the time needs a zone, such as Z or +02:00")
        # It derives no table first, since nothing that the key wrote may stand in the way.
        self.home.reload()
        return revoke(self._lake, machine, since, required_reason(reason))
