"""An event in the Open Cybersecurity Schema Framework, with its Host profile."""

from collections.abc import Mapping
from typing import Any

from tracelake.sandbox.investigation import Event

VERSION = "1.8.0"
# Each class's activity 1 is the one meant: launch, logon, open and query.
_CLASSES = {"process": 1007, "logon": 3002, "connection": 4001, "dns": 4003}
_SERVER, _INFORMATIONAL, _SUCCESS, _REGULAR_FILE, _REMOTE_INTERACTIVE = 1, 1, 1, 1, 10
_RESOLVER = "10.1.1.53"


def image_of(command: str) -> str:
    return f"/usr/bin/{command.split()[0]}"


def as_ocsf(event: Event, message: str, addresses: Mapping[str, str]) -> dict[str, Any]:
    facts, time, class_uid = event.facts, int(1000 * event.time), _CLASSES[event.kind]
    host = {"name": facts["host"], "hostname": f"{facts['host']}.corp.example", "ip": addresses[facts["host"]]}
    user = {"name": facts["account"]}
    session = {"session": {"uid": facts["session"]}} if facts["session"] else {}
    own: dict[str, Any] = {"actor": {"user": user, **session}}
    if event.kind == "logon":
        source = {"ip": facts["address"], "port": facts["port"]}
        own = {"user": user, **session, "src_endpoint": source, "dst_endpoint": host}
        own |= {"service": {"name": "sshd"}, "is_remote": True, "logon_type_id": _REMOTE_INTERACTIVE}
    elif event.kind == "process":
        path = image_of(facts["command"])
        file = {"name": path.rpartition("/")[2], "path": path, "type_id": _REGULAR_FILE}
        own["process"] = {"pid": facts["pid"], "cmd_line": facts["command"], "file": file, "created_time": time}
        own["process"] |= {"terminated_time": time + 15_000} if facts["state"] == "exited" else {}
    elif event.kind == "connection":
        own["actor"]["process"] = {"pid": facts["pid"]}
        own |= {"src_endpoint": host | {"port": facts["port"]}, "dst_endpoint": {"ip": facts["address"]}}
    else:
        own["actor"]["process"] = {"pid": facts["pid"]}
        own |= {"src_endpoint": host, "dst_endpoint": {"ip": _RESOLVER, "port": 53}}
        own |= {"query": {"hostname": facts["domain"], "type": "A"}, "answers": [{"rdata": facts["address"]}]}
    return {
        "class_uid": class_uid,
        "category_uid": class_uid // 1000,
        "activity_id": 1,
        "type_uid": 100 * class_uid + 1,
        "time": time,
        "severity_id": _INFORMATIONAL,
        "status_id": _SUCCESS,
        "message": message,
        "metadata": {"uid": facts["uid"], "version": VERSION, "profiles": ["host"], "product": {"name": "sensor"}},
        "device": host | {"type_id": _SERVER},
        **own,
    }
