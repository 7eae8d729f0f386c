"""The few packets of TVM's RPC protocol (v0.22 and later) that loading the runner takes."""

from enum import IntEnum
from typing import NamedTuple

from tunefleet.wire.binary import Cursor, ProtocolError, pack, span

MAGIC = 0xFF271
DUPLICATE_KEY = MAGIC + 1
WRONG_KEY = MAGIC + 2
# TVM has sent the same string ever since v0.8, whatever else changed.
_PROTOCOL_VERSION = b"0.8.0"
_OBJECT_REFERENCE = 115


class Code(IntEnum):
    SHUTDOWN = 1
    INIT_SERVER = 2
    CALL = 3
    RETURN = 4
    EXCEPTION = 5
    GET_GLOBAL = 9


class _Type(IntEnum):
    NONE = 0
    INT = 1
    BOOL = 2
    POINTER = 4
    TEXT = 8
    BYTES = 9
    OBJECT = 64


class Handle(NamedTuple):
    """An object that lives in the server."""

    address: int


class RemoteError(Exception):
    """The server raised an exception."""


class OldServerError(Exception):
    """The server encodes arguments as TVM did up to v0.20."""


Value = bool | int | str | bytes | Handle | None


def greeting(text: str) -> bytes:
    data = text.encode()
    return pack("ii", MAGIC, len(data)) + data


def _packet(code: Code, body: bytes = b"") -> bytes:
    return span(pack("i", code) + body)


def _arguments(*values: Value) -> bytes:
    parts = [pack("i", len(values))]
    for value in values:
        if isinstance(value, Handle):
            parts.append(pack("iIQ", _Type.OBJECT, _OBJECT_REFERENCE, value.address))
        elif isinstance(value, str):
            parts.append(pack("i", _Type.TEXT) + span(value.encode()))
        elif isinstance(value, bytes):
            parts.append(pack("i", _Type.BYTES) + span(value))
        elif value is None:
            parts.append(pack("i", _Type.NONE))
        else:
            parts.append(pack("iq", _Type.BOOL if isinstance(value, bool) else _Type.INT, value))
    return b"".join(parts)


def init_server() -> bytes:
    return _packet(Code.INIT_SERVER, span(_PROTOCOL_VERSION) + _arguments())


def get_global(name: str) -> bytes:
    return _packet(Code.GET_GLOBAL, _arguments(name))


def call(function: Handle, *arguments: Value) -> bytes:
    return _packet(Code.CALL, pack("Q", function.address) + _arguments(*arguments))


def shutdown() -> bytes:
    return _packet(Code.SHUTDOWN)


def check_initialised(packet: bytes) -> None:
    """The first reply is a null, whose type code tells the generations apart."""
    cursor = Cursor(packet)
    if cursor.number("i") == Code.EXCEPTION or (cursor.number("i"), cursor.number("i")) == (1, 4):
        raise OldServerError
    decode_return(packet)


def decode_return(packet: bytes) -> Value:
    """The value in a reply, given without its size. A call's reply has its type code first."""
    cursor = Cursor(packet)
    code, count = cursor.number("i"), cursor.number("i")
    if code not in (Code.RETURN, Code.EXCEPTION) or count not in (1, 2):
        raise ProtocolError(f"the server sent the unexpected packet {code}")
    values = [_value(cursor) for _ in range(count)]
    if code == Code.EXCEPTION:
        raise RemoteError(str(values[-1]))
    return values[-1]


def _value(cursor: Cursor) -> Value:
    match kind := cursor.number("i"):
        case _Type.NONE:
            return None
        case _Type.INT | _Type.BOOL:
            return int(cursor.number("q"))
        case _Type.POINTER:
            return Handle(address) if (address := cursor.number("Q")) else None
        case _Type.TEXT:
            return cursor.text()
        case _Type.BYTES:
            return cursor.span()
    raise ProtocolError(f"the server sent a value of the unexpected type {kind}")
