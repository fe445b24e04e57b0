"""Flows as the frames of a pcap file. It is only ever a file: nothing here opens a socket."""

import io
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from socket import inet_aton

import dpkt
from dpkt.tcp import TH_ACK, TH_FIN, TH_PUSH, TH_SYN

from tracelake.environments.network_hunt.events import TRANSPORTS, Flow
from tracelake.environments.network_hunt.payloads import chunks, messages

FILE = "capture.pcap"
MICROSECONDS = 10**6
_ETHERNET_BYTES, _SEGMENT_BYTES = 14, 1460
_PROTOCOLS = {"tcp": dpkt.ip.IP_PROTO_TCP, "udp": dpkt.ip.IP_PROTO_UDP, "icmp": dpkt.ip.IP_PROTO_ICMP}
_Segment = tuple[bool, dpkt.Packet, int]
"""Whether the client sends it, the transport layer's packet, and the size of its payload."""


@dataclass
class Frame:
    time: int
    """In microseconds. No two frames of a capture have the same."""
    from_client: bool
    content: bytes
    payload_bytes: int
    number: int = 0

    @property
    def ip_bytes(self) -> int:
        return len(self.content) - _ETHERNET_BYTES


@dataclass(frozen=True)
class Capture:
    pcap: bytes
    frames: dict[Flow, list[Frame]]


def capture_of(flows: Iterable[Flow]) -> Capture:
    frames, file, last = {flow: list(_frames(flow)) for flow in flows}, io.BytesIO(), 0
    writer = dpkt.pcap.Writer(file, snaplen=65_535)
    in_order = sorted((frame for each in frames.values() for frame in each), key=lambda frame: frame.time)
    for number, frame in enumerate(in_order, 1):
        frame.number = number
        frame.time = last = max(frame.time, last + 1)
        writer.writepkt_time(frame.content, frame.time / MICROSECONDS)
    return Capture(file.getvalue(), frames)


def _frames(flow: Flow) -> Iterator[Frame]:
    rng, transport, time = random.Random(flow.uid), TRANSPORTS[flow.kind], round(flow.time * MICROSECONDS)
    ends, delay = (inet_aton(flow.client), inet_aton(flow.server)), rng.randrange(300, 4000)
    segments = list({"tcp": _tcp, "udp": _udp, "icmp": _icmp}[transport](flow, rng))
    for place, (from_client, segment, size) in enumerate(segments):
        source, target = ends if from_client else ends[::-1]
        packet = dpkt.ip.IP(src=source, dst=target, p=_PROTOCOLS[transport], id=rng.getrandbits(16), data=segment)
        # Locally administered hardware addresses, then the type of IPv4.
        ethernet = b"\2\0" + target + b"\2\0" + source + b"\x08\0"
        if place == len(segments) - 3:
            time += round(flow.idle_seconds * MICROSECONDS)
        yield Frame(time + place * delay, from_client, ethernet + bytes(packet), size)


def _ports(flow: Flow, from_client: bool) -> dict[str, int]:
    ports = flow.client_port, flow.server_port
    return dict(zip(("sport", "dport"), ports if from_client else ports[::-1], strict=True))


def _tcp(flow: Flow, rng: random.Random) -> Iterator[_Segment]:
    """A connection ends with three segments. A probe of a closed port gets no answer."""
    steps = [(True, TH_SYN, b"")]
    if said := messages(flow, rng):
        steps += [(False, TH_SYN | TH_ACK, b""), (True, TH_ACK, b"")]
        steps += [(side, TH_PUSH | TH_ACK, part) for side, data in said for part in chunks(data, _SEGMENT_BYTES)]
        steps += [(True, TH_FIN | TH_ACK, b""), (False, TH_FIN | TH_ACK, b""), (True, TH_ACK, b"")]
    sent = {True: rng.getrandbits(31), False: rng.getrandbits(31)}
    for side, flags, data in steps:
        acknowledged = sent[not side] if flags & TH_ACK else 0
        segment = dpkt.tcp.TCP(**_ports(flow, side), seq=sent[side], ack=acknowledged, flags=flags, data=data)
        yield side, segment, len(data)
        sent[side] += len(data) + bool(flags & (TH_SYN | TH_FIN))


def _udp(flow: Flow, rng: random.Random) -> Iterator[_Segment]:
    for side, data in messages(flow, rng):
        yield side, dpkt.udp.UDP(**_ports(flow, side), ulen=8 + len(data), data=data), len(data)


def _icmp(flow: Flow, rng: random.Random) -> Iterator[_Segment]:
    for side, data in messages(flow, rng):
        echo = dpkt.icmp.ICMP.Echo(id=flow.client_port, seq=1, data=data)
        yield side, dpkt.icmp.ICMP(type=dpkt.icmp.ICMP_ECHO if side else dpkt.icmp.ICMP_ECHOREPLY, data=echo), len(data)
