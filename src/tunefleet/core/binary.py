"""Packs and unpacks the little-endian fields of TVM's binary protocols and of ours."""

import struct
from typing import Any


class ProtocolError(Exception):
    """The peer sent something that its protocol does not allow."""


def pack(layout: str, *values: Any) -> bytes:
    return struct.pack("<" + layout, *values)


def span(data: bytes) -> bytes:
    """Returns `data` prefixed with its size as a 64-bit number."""
    return pack("Q", len(data)) + data


class Cursor:
    """Reads the fields of a message in order. Reading past its end raises `ProtocolError`."""

    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._rest):
            raise ProtocolError("a message is cut off")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return bytes(taken)

    def number(self, layout: str) -> Any:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))[0]

    def span(self) -> bytes:
        return self.take(self.number("Q"))

    def text(self) -> str:
        return self.span().decode(errors="replace")
