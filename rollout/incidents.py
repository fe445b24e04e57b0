"""Opening, announcing and closing incidents. An environment with an open one gets no new task."""

import json
import secrets
import urllib.request
from collections.abc import Callable, Collection
from http.client import HTTPException

from pydantic import HttpUrl

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.events_to_tables import catch_up
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.lakehouse.materializer.rows import INCIDENT_TYPES, incident_rows
from tracelake.lakehouse.query import Row
from tracelake.stream.control_events import IncidentClosed, IncidentOpened
from tracelake.stream.journal import Journal

Announcer = Callable[[str], None]
_WEBHOOK_SECONDS = 10


class IncidentReporter:
    def __init__(self, journal: Journal, run_id: str | None, announce: Announcer, webhook: HttpUrl | None) -> None:
        self._stream = journal.new_stream("ctl", run_id)
        self._announce, self._webhook = announce, webhook

    def open(self, episode_id: str, environment: str, reason: str) -> None:
        """People are told even when the log cannot be reached."""
        incident = IncidentOpened(
            incident_id=f"inc-{secrets.token_hex(4)}", episode_id=episode_id, environment=environment, reason=reason
        )
        text = f"INCIDENT {incident.incident_id} in {environment}: {reason}. Episode {episode_id} is quarantined."
        try:
            self._stream.record(incident)
        finally:
            self._announce(text)
            if self._webhook:
                self._post({"text": text, **incident.model_dump()})

    def _post(self, body: dict[str, str]) -> None:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(str(self._webhook), json.dumps(body).encode(), headers)
        try:
            urllib.request.urlopen(request, timeout=_WEBHOOK_SECONDS).close()
        except (OSError, HTTPException) as error:
            # A webhook's address is often its password, so it is left out.
            self._announce(f"warning: the webhook did not take the incident: {type(error).__name__}")


def incidents(lake: Lake) -> list[Row]:
    """From the signed events, so that editing a table closes nothing."""
    ingest(lake, lake.home.log)
    return incident_rows(lake.trusted(INCIDENT_TYPES))


def find_incident(lake: Lake, incident_id: str) -> Row:
    for incident in incidents(lake):
        if incident["incident_id"] == incident_id:
            return incident
    raise BadInput(f"no incident is named {incident_id!r}; `tracelake incident list` lists them")


def refuse_if_open(lake: Lake, environments: Collection[str]) -> None:
    for incident in incidents(lake):
        if incident["status"] == "open" and incident["environment"] in environments:
            name = incident["incident_id"]
            raise TracelakeError(
                f"{incident['environment']} gets no new task while incident {name} is open; "
                f"see `tracelake incident show {name}`"
            )


def close_incident(lake: Lake, incident_id: str, reason: str) -> Row:
    home = lake.home
    if not reason.strip():
        raise BadInput("--reason: say what was found and what was done about it")
    if find_incident(lake, incident_id)["status"] == "closed":
        raise BadInput(f"incident {incident_id} is closed already")
    home.record_decision(IncidentClosed(incident_id=incident_id, reason=home.masker.mask(reason)))
    catch_up(lake)
    return find_incident(lake, incident_id)
