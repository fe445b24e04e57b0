"""Opening, announcing and closing incidents. An environment with an open one gets no new task."""

import json
import secrets
from collections.abc import Callable, Collection
from http.client import HTTPException
from urllib.request import Request, urlopen

from tracelake.core.errors import BadInput, LogGap, TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.rows import INCIDENT_TYPES, incident_rows
from tracelake.lakehouse.query import Row
from tracelake.stream.control_events import IncidentClosed, IncidentOpened
from tracelake.stream.home import Home
from tracelake.stream.watch import Watch

Announcer = Callable[[str], None]
_WEBHOOK_SECONDS = 10


def open_incident(
    home: Home, run_id: str | None, announce: Announcer, episode_id: str, environment: str, reason: str
) -> None:
    """People are told even when the log cannot be reached."""
    incident = IncidentOpened(
        incident_id=f"inc-{secrets.token_hex(4)}", episode_id=episode_id, environment=environment, reason=reason
    )
    text = f"INCIDENT {incident.incident_id} in {environment}: {reason}. Episode {episode_id} is quarantined."
    try:
        home.journal().new_stream("ctl", run_id).record(incident)
    finally:
        announce(text)
        if webhook := home.settings.containment.webhook:
            body, headers = json.dumps({"text": text, **incident.model_dump()}), {"Content-Type": "application/json"}
            try:
                urlopen(Request(str(webhook), body.encode(), headers), timeout=_WEBHOOK_SECONDS).close()
            except (OSError, HTTPException) as error:
                # A webhook's address is often its password, so it is left out.
                announce(f"warning: the webhook did not take the incident: {type(error).__name__}")


def incidents(lake: Lake) -> list[Row]:
    """From the signed events, so that editing a table closes nothing."""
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


class IncidentWatch:
    """Asking the tables takes long, so it does that only when the log has news of an incident."""

    def __init__(self, lake: Lake, environments: Collection[str]) -> None:
        self._lake, self._environments = lake, environments
        self._watch, self._must_ask = Watch(lake.home, [IncidentOpened.type]), True
        self.refuse_if_open()

    def refuse_if_open(self, *, even_without_news: bool = False) -> None:
        try:
            self._must_ask |= bool(self._watch.news()) or even_without_news
        except LogGap:
            # Nothing is played during a long stage of SFT. What the log has dropped since, the lake holds.
            self._watch, self._must_ask = Watch(self._lake.home, [IncidentOpened.type]), True
        if self._must_ask:
            refuse_if_open(self._lake, self._environments)
            self._must_ask = False


def close_incident(lake: Lake, incident_id: str, reason: str) -> Row:
    if not reason.strip():
        raise BadInput("--reason: say what was found and what was done about it")
    if find_incident(lake, incident_id)["status"] == "closed":
        raise BadInput(f"incident {incident_id} is closed already")
    lake.home.record_decision(IncidentClosed(incident_id=incident_id, reason=reason))
    return find_incident(lake, incident_id)
