"""The files that the agent gets, and the records in them that a case may cite."""

from collections.abc import Sequence
from dataclasses import replace

from tracelake.environments.network_hunt.capture import FILE, capture_of
from tracelake.environments.network_hunt.events import Approval, Flow, Notice
from tracelake.environments.network_hunt.story import Hunt
from tracelake.environments.network_hunt.zeek import logs_of, tab_separated
from tracelake.sandbox.investigation import Event, Evidence, Record

_COLUMNS = ("id", "host", "service", "status", "network", "domain", "started_from", "max_connections", "purpose")


def render(story: Hunt, events: Sequence[Event], planted: str) -> Evidence:
    """`planted` goes into the packets of the alert's first flow, and from there into its notice."""
    quoted, flows = story.leads[0].causes[0], [each for each in events if isinstance(each, Flow)]
    capture = capture_of(replace(e, text=f"{e.text} {planted}") if planted and e is quoted else e for e in flows)
    approvals = sorted((each for each in events if isinstance(each, Approval)), key=lambda each: each.id)
    records = [Record(each.id, each, (each.status,)) for each in approvals]
    for flow, frames in zip(flows, capture.frames.values(), strict=True):
        records.append(Record(flow.uid, flow, ends := (flow.client, flow.server)))
        records += [Record(str(each.number), flow, ends, opened_by=("pcap", "tshark", "tcpdump")) for each in frames]
    tables = {
        "approvals.tsv": tab_separated([_COLUMNS, *([getattr(each, name) for name in _COLUMNS] for each in approvals)]),
        "hosts.tsv": tab_separated([("host", "address"), *sorted(story.site.hosts.items())]),
    }
    logs = logs_of(capture, (each for each in events if isinstance(each, Notice)))
    return Evidence(records, {FILE: capture.pcap, **logs, **tables})
