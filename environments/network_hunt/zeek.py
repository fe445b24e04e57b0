"""A capture's logs, in Zeek's tab-separated form and with some of its fields."""

from collections.abc import Iterable, Iterator, Sequence

from tracelake.environments.network_hunt import payloads
from tracelake.environments.network_hunt.capture import MICROSECONDS, Capture, Frame
from tracelake.environments.network_hunt.events import TRANSPORTS, Flow, Notice

Row = Sequence[object]
_ENDS = "ts:time uid:string id.orig_h:addr id.orig_p:port id.resp_h:addr id.resp_p:port"
_FIELDS = {
    "conn": "proto:enum service:string duration:interval orig_bytes:count resp_bytes:count conn_state:string "
    "orig_pkts:count orig_ip_bytes:count resp_pkts:count resp_ip_bytes:count",
    "dns": "proto:enum trans_id:count query:string qtype_name:string rcode_name:string answers:vector[string]",
    "http": "method:string host:string uri:string user_agent:string request_body_len:count "
    "response_body_len:count status_code:count",
    "ssl": "version:string cipher:string server_name:string",
    "notice": "proto:enum note:enum msg:string sub:string",
}
_HEADER = "#separator \\x09\n#set_separator\t,\n#empty_field\t(empty)\n#unset_field\t-\n"
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), 127)}
_ECHO_REQUEST = 8


def logs_of(capture: Capture, notices: Iterable[Notice]) -> dict[str, str]:
    rows: dict[str, list[Row]] = {name: [] for name in _FIELDS}
    noticed = {each.first.uid: each for each in notices}
    for flow, frames in capture.frames.items():
        port = _ECHO_REQUEST if flow.kind == "ping" else flow.client_port
        for name, frame, fields in _entries(flow, frames, noticed.get(flow.uid)):
            rows[name].append(
                [_seconds(frame.time), flow.uid, flow.client, port, flow.server, flow.server_port, *fields]
            )
    return {f"{name}.log": _log(name, each) for name, each in rows.items()}


def tab_separated(rows: Iterable[Row]) -> str:
    lines = ("\t".join("-" if each in ("", None) else str(each).translate(_ESCAPES) for each in row) for row in rows)
    return "".join(f"{line}\n" for line in lines)


def _log(name: str, rows: Iterable[Row]) -> str:
    names, types = zip(*(each.split(":") for each in f"{_ENDS} {_FIELDS[name]}".split()), strict=True)
    return _HEADER + tab_separated([["#path", name], ["#fields", *names], ["#types", *types], *rows])


def _entries(flow: Flow, frames: list[Frame], notice: Notice | None) -> Iterator[tuple[str, Frame, Row]]:
    """Each log that has the flow, the frame whose time it gives, and its own fields."""
    transport, opening = TRANSPORTS[flow.kind], next((each for each in frames if each.payload_bytes), frames[0])
    yield "conn", frames[0], [transport, *_summary(flow, frames)]
    if flow.kind == "dns":
        kind, answer = ("A", flow.answer) if flow.answer else ("TXT", f"TXT {len(flow.text.encode())} {flow.text}")
        # A comma would part the vector's items.
        fields = [payloads.transaction_id(flow), flow.name, kind, "NOERROR", answer.replace(",", "\\x2c")]
        yield "dns", opening, [transport, *fields]
    if flow.kind == "http":
        method, uri = payloads.request_line(flow)
        yield "http", opening, [method, flow.name, uri, flow.text, flow.upload_bytes, payloads.REPLY_BYTES, 200]
    if flow.kind == "ssl":
        yield "ssl", opening, ["TLSv13", "TLS_AES_128_GCM_SHA256", flow.name]
    if notice:
        message = f"{notice.storyline.title} from {notice.host}"
        yield "notice", frames[0], [transport, f"Hunt::{notice.storyline.note}", message, flow.text]


def _summary(flow: Flow, frames: list[Frame]) -> Row:
    sides = [[each for each in frames if each.from_client == side] for side in (True, False)]
    totals = [total for side in sides for total in (len(side), sum(each.ip_bytes for each in side))]
    if flow.kind == "syn":
        return [None, None, None, None, "S0", *totals]
    # Zeek's duration leaves out the last acknowledgement.
    end = frames[-2 if TRANSPORTS[flow.kind] == "tcp" else -1]
    service, state = (None, "OTH") if flow.kind == "ping" else (flow.kind, "SF")
    sizes = [sum(each.payload_bytes for each in side) for side in sides]
    return [service, _seconds(end.time - frames[0].time), *sizes, state, *totals]


def _seconds(microseconds: int) -> str:
    return "{}.{:06}".format(*divmod(microseconds, MICROSECONDS))
