"""The reference solution, which reads the logs. Of a task it knows only the prompt and what the tools return."""

import re
from collections.abc import Generator
from typing import TypeVar

from tracelake.sandbox.environment import Script, Step
from tracelake.sandbox.investigation import Disposition, close_case
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall

T = TypeVar("T")
Steps = Generator[ToolCall, Step, T]
Row = list[str]
# Places in a log's line, and then in an entry of the register.
_TIME, _UID, _CLIENT, _SERVER, _PORT, _PROTOCOL, _DURATION = 0, 1, 2, 4, 5, 6, 8
_ID, _HOST, _SERVICE, _STATUS, _NETWORK, _DOMAIN, _STARTED_FROM, _MOST = range(8)
_UNSET = "-"


def solve(prompt: str) -> Script:
    host = re.findall(r"from (\w+)\.", prompt)[0]
    [notice] = yield from _rows(f"grep -w {host} notice.log")
    protocol, port, prefix = notice[_PROTOCOL], notice[_PORT], notice[_SERVER].rpartition(".")[0]
    service, network = protocol if protocol == "icmp" else f"{protocol}/{port}", f"{prefix}.0/24"
    entries = yield from _rows(f"grep -w {host} approvals.tsv")
    [entry] = [each for each in entries if (each[_HOST], each[_SERVICE]) == (host, service)]
    has_trail, by_resolver = "SSH" in prompt, protocol == "udp" and prefix.startswith("10.")
    hosts, cited = (yield from _trail(notice)) if has_trail else ([], [])
    hosts, domain, count = [host, *hosts], _UNSET, 0
    if entry[_DOMAIN] != _UNSET or by_resolver:
        [[domain]] = yield from _rows(f"grep -h {notice[_UID]} dns.log http.log ssl.log | grep -oE '\\w+\\.example'")
    if entry[_MOST] != _UNSET:
        there = f"$9 ~ /{domain}$/" if by_resolver else f'index($5, "{prefix}.") == 1 && $6 == {port}'
        log = "dns.log" if by_resolver else "conn.log"
        [[counted]] = yield from _rows(f"awk '$3 == \"{notice[_CLIENT]}\" && {there}' {log} | wc -l")
        count = int(counted)
    disposition = judge(entry, network, domain, hosts[-1], count)
    if disposition == "malicious":
        bpf = for_domain(domain) if by_resolver else f"dst net {network} and {service.replace('/', ' dst port ')}"
        if has_trail and not by_resolver:
            bpf += yield from _exemptions(host, service, network)
        yield call("submit_filter", bpf=bpf)
        yield call("isolate_host", host=hosts[-1])
    yield from close_case(disposition, hosts * (disposition == "malicious"), [notice[_UID], *cited, entry[_ID]])


def judge(entry: Row, network: str, domain: str, origin: str, count: int) -> Disposition:
    if entry[_STATUS] == "missing":
        return "escalate"
    seen = {_STATUS: "approved", _NETWORK: network, _DOMAIN: domain, _STARTED_FROM: origin}
    is_within = entry[_MOST] == _UNSET or count <= int(entry[_MOST])
    return "benign" if is_within and all(entry[at] in (_UNSET, value) for at, value in seen.items()) else "malicious"


def for_domain(domain: str) -> str:
    """A query ends with its name, a zero, and four bytes of type and class. The labels before it vary in length."""
    name = b"".join(bytes([len(label)]) + label.encode() for label in domain.split("."))
    places = [*range(0, len(name) - 4, 4), len(name) - 4]
    tests = (f"udp[udp[4:2] - {len(name) + 5 - at}:4] = 0x{name[at : at + 4].hex()}" for at in places)
    return " and ".join(["udp dst port 53", *tests])


def _rows(command: str) -> Steps[list[Row]]:
    step = yield call("shell", command=command)
    return [line.split("\t") for line in step.observation.splitlines()[1:]]


def _trail(flow: Row) -> Steps[tuple[list[str], list[str]]]:
    """The hosts before this flow's, and the connections between them."""
    hosts, uids = list[str](), list[str]()
    while True:
        inbound = yield from _rows(f"awk '$5 == \"{flow[_CLIENT]}\" && $6 == 22' conn.log")
        then = float(flow[_TIME])
        found = [each for each in inbound if 0 < then - float(each[_TIME]) < float(each[_DURATION])]
        if not found:
            return hosts, uids
        [flow] = found
        [[host, _]] = yield from _rows(f"grep -wF {flow[_CLIENT]} hosts.tsv")
        hosts.append(host)
        uids.append(flow[_UID])


def _exemptions(host: str, service: str, network: str) -> Steps[str]:
    clauses = ""
    for entry in (yield from _rows(f"grep -wF {network} approvals.tsv")):
        if entry[_HOST] != host and (entry[_SERVICE], entry[_STATUS]) == (service, "approved"):
            [[_, address]] = yield from _rows(f"grep -w {entry[_HOST]} hosts.tsv")
            clauses += f" and not src host {address}"
    return clauses
