"""`incident list`, `incident show` and `incident close`."""

from typing import Annotated

import typer

from tracelake.cli.options import Common
from tracelake.cli.printing import print_json, print_table, say
from tracelake.cli.transcript import print_transcript

Id = Annotated[str, typer.Argument(metavar="INCIDENT", help="Its id, from `incident list`.")]
_COLUMNS = ("incident_id", "status", "environment", "episode_id", "time", "reason")


def list_incidents(common: Common) -> None:
    """List the incidents, open and closed."""
    rows = common.for_tables().incidents()
    if common.as_json:
        print_json(rows)
    else:
        print_table(_COLUMNS, ([row[column] for column in _COLUMNS] for row in rows))


def show(common: Common, incident_id: Id) -> None:
    """Print an incident, with the transcript of its quarantined episode."""
    incident, record = common.for_tables().incident(incident_id)
    if common.as_json:
        print_json(incident)
        return
    print_table(["field", "value"], incident.items())
    if record:
        say()
        print_transcript(record)
    if incident["status"] == "open":
        say(f"\nOnce the cause is mended: tracelake incident close {incident_id} --reason TEXT")


def close(
    common: Common,
    incident_id: Id,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What was found, and what was done about it.")],
) -> None:
    """Close an incident, so that its environment gets tasks again. The episode stays quarantined."""
    common.answer(common.for_tables().close_incident(incident_id, reason), f"{incident_id} is closed.")
