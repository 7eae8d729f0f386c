"""The messages of TVM's tracker: JSON after a 32-bit size."""

import json
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

from tunefleet.wire.binary import ProtocolError, pack

MAGIC = 0x2F271
MAX_FRAME_BYTES = 1 << 20


class Code(IntEnum):
    FAIL = -1
    SUCCESS = 0
    PING = 1
    STOP = 2
    PUT = 3
    REQUEST = 4
    UPDATE_INFO = 5
    SUMMARY = 6
    GET_PENDING_MATCHKEYS = 7


class Grant(NamedTuple):
    host: str
    port: int
    matchkey: str


class _ServerInfo(msgspec.Struct):
    key: str = ""


class _Queue(msgspec.Struct):
    free: int = 0


class _Summary(msgspec.Struct):
    server_info: list[_ServerInfo]
    queue_info: dict[str, _Queue]


def frame(message: Any) -> bytes:
    body = json.dumps(message).encode()
    return pack("i", len(body)) + body


def _decode_success(body: bytes, kind: Any) -> Any:
    try:
        code, value = msgspec.json.decode(body, type=tuple[int, msgspec.Raw])
        if code == Code.SUCCESS:
            return msgspec.json.decode(value, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    raise ProtocolError(f"the tracker answered {body[:200].decode(errors='replace')!r}")


def decode_grant(body: bytes) -> Grant:
    return Grant(*_decode_success(body, tuple[str, int, str]))


def count_devices(body: bytes) -> dict[str, int]:
    """How many devices each key has, from a summary. A proxy's show only while they are free."""
    summary: _Summary = _decode_success(body, _Summary)
    counts: dict[str, int] = {}
    for server in summary.server_info:
        key = server.key.removeprefix("server:")
        counts[key] = counts.get(key, 0) + 1
    for key, queue in summary.queue_info.items():
        if queue.free > counts.get(key, 0):
            counts[key] = queue.free
    return counts
