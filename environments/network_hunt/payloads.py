"""What the two ends of a flow say to each other. It is well-formed, and its bodies are random bytes."""

import random
import socket

import dpkt

from tracelake.environments.network_hunt.events import Flow

Message = tuple[bool, bytes]
"""Whether the client sends it, and its bytes."""
TTL = 300
SSH_BANNER = "SSH-2.0-OpenSSH_9.2p1"
REPLY_BYTES = 64
_HANDSHAKE, _APPLICATION_DATA, _MAX_RECORD = 22, 23, 16_384
_TLS_1_2, _TLS_1_3, _AES_128_GCM_SHA256 = b"\3\3", b"\3\4", b"\x13\1"
_SERVER_NAME, _ALPN, _SUPPORTED_VERSIONS = b"\0\0", b"\0\x10", b"\0\x2b"


def messages(flow: Flow, rng: random.Random) -> list[Message]:
    match flow.kind:
        case "http":
            return _http(flow, rng)
        case "ssl":
            return _tls(flow, rng)
        case "dns":
            return _dns(flow)
        case "ssh":
            return [(from_client, f"{SSH_BANNER}\r\n".encode()) for from_client in (True, False)]
        case "ping":
            return [(from_client, flow.text.encode()) for from_client in (True, False)]
        case "syn":
            return []


def request_line(flow: Flow) -> tuple[str, str]:
    return ("PUT", f"/parts/{flow.client_port % 1000}") if flow.upload_bytes else ("GET", "/")


def transaction_id(flow: Flow) -> int:
    return flow.client_port * 40_503 % 2**16


def chunks(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def _http(flow: Flow, rng: random.Random) -> list[Message]:
    def body(size: int) -> bytes:
        headers = f"Content-Type: application/octet-stream\r\nContent-Length: {size}\r\n" * bool(size)
        return f"{headers}\r\n".encode() + rng.randbytes(size)

    request = f"{' '.join(request_line(flow))} HTTP/1.1\r\nHost: {flow.name}\r\nUser-Agent: {flow.text}\r\n"
    return [(True, request.encode() + body(flow.upload_bytes)), (False, b"HTTP/1.1 200 OK\r\n" + body(REPLY_BYTES))]


def _dns(flow: Flow) -> list[Message]:
    dns = dpkt.dns
    kind = dns.DNS_A if flow.answer else dns.DNS_TXT
    question = {"id": transaction_id(flow), "qd": [dns.DNS.Q(name=flow.name, type=kind)]}
    data = socket.inet_aton(flow.answer) if flow.answer else _strings(flow.text)
    answer = dns.DNS.RR(name=flow.name, type=kind, ttl=TTL, rdata=data)
    reply = dns.DNS(op=dns.DNS_QR | dns.DNS_RD | dns.DNS_RA, an=[answer], **question)
    return [(True, bytes(dns.DNS(**question))), (False, bytes(reply))]


def _tls(flow: Flow, rng: random.Random) -> list[Message]:
    def record(kind: int, content: bytes) -> bytes:
        return bytes([kind]) + _TLS_1_2 + _sized(2, content)

    def hello(kind: bytes, choices: bytes, extensions: dict[bytes, bytes]) -> bytes:
        listed = b"".join(name + _sized(2, value) for name, value in extensions.items())
        return record(_HANDSHAKE, kind + _sized(3, _TLS_1_2 + rng.randbytes(32) + b"\0" + choices + _sized(2, listed)))

    def data(size: int) -> bytes:
        return b"".join(record(_APPLICATION_DATA, each) for each in chunks(rng.randbytes(size), _MAX_RECORD))

    offered = {
        _SERVER_NAME: _sized(2, b"\0" + _sized(2, flow.name.encode())),
        _ALPN: _sized(2, _strings(flow.text)),
        _SUPPORTED_VERSIONS: _sized(1, _TLS_1_3),
    }
    return [
        (True, hello(b"\1", _sized(2, _AES_128_GCM_SHA256) + _sized(1, b"\0"), offered)),
        (False, hello(b"\2", _AES_128_GCM_SHA256 + b"\0", {_SUPPORTED_VERSIONS: _TLS_1_3})),
        (True, data(flow.upload_bytes or 120)),
        (False, data(REPLY_BYTES)),
    ]


def _sized(width: int, content: bytes) -> bytes:
    return len(content).to_bytes(width) + content


def _strings(text: str) -> bytes:
    """As TXT and ALPN both hold them."""
    return b"".join(_sized(1, each) for each in chunks(text.encode(), 255))
