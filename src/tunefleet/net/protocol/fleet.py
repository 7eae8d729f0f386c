"""What our tracker adds to TVM's protocol, in the same frames.

A server that has enrolled sends beats, and the tracker answers each with one. The tracker also
sends summonses. The server acknowledges one by dialling the tracker's port and greeting it, as it
would a proxy, with `server:TICKET`. That connection then carries the client's RPC session.
"""

from enum import Enum
from typing import Annotated, Any
from urllib.parse import quote, unquote

import msgspec

from tunefleet.core.binary import ProtocolError
from tunefleet.core.platforms import Platform
from tunefleet.net.protocol.tracker import DECODING_ERRORS, Code, Key

NAME = "tunefleet"
VERSION = 1
WELCOME = [Code.SUCCESS, {NAME: VERSION}]
# A matchkey that starts like this is redeemed at the tracker's own port.
RELAYED = "relay:"
# A lent device has no TVM, and only this function. Given nothing, it returns a `Loan` as JSON.
LENT_RUNNER = "tunefleet.runner"
BEAT_S = 1.0
GIVE_UP_S = 15.0
MAX_FAULT_LENGTH = 300


class Enrolment(msgspec.Struct):
    key: Key
    name: Key  # the same after a restart
    port: int
    aside: bool = False


class Beat(msgspec.Struct, tag="beat"):
    direct_client: Key | None = None  # who holds the device through its own port
    lendable: bool = False  # its one client is idle, and another may be served meanwhile
    fault: Annotated[str, msgspec.Meta(max_length=MAX_FAULT_LENGTH)] | None = None
    aside: bool = False  # it is being set up or brought back, and takes no client
    temperature_c: Annotated[float, msgspec.Meta(gt=-274, lt=1000)] | None = None


class Drain(msgspec.Struct):
    device: str
    drained: bool
    evicts: bool = False


class Loan(msgspec.Struct):
    platform: Platform
    is_emulated: bool


class Summons(msgspec.Struct, tag="summons"):
    ticket: str
    client: str
    borrows: bool


class DeviceState(str, Enum):
    """What `tunefleet status` shows of a device. The values are sent and printed as they are."""

    FREE = "free"
    HELD = "held"
    SET_ASIDE = "set aside"  # its server is setting it up, checking it or recovering it
    DRAINING = "draining"  # drained, but its holder has not finished yet
    DRAINED = "drained"
    UNRESPONSIVE = "unresponsive"
    OFFLINE = "offline"
    UNKNOWN = "unknown"  # a stock tracker does not say


class DeviceStatus(msgspec.Struct):
    name: str
    key: str
    kind: str  # tunefleet or stock
    state: str  # a `DeviceState`'s value; plain text, so that a newer tracker may add states
    state_s: float | None = None
    holders: list[str] = []
    held_s: float | None = None
    grants: int = 0
    last_fault: str | None = None
    last_fault_s: float | None = None
    temperature_c: float | None = None
    drained: bool = False


class KeyStatus(msgspec.Struct):
    key: str
    total: int
    free: int
    pending: int


class Wait(msgspec.Struct):
    """All of one address's requests for one key."""

    key: str
    client: str
    requests: int
    longest_s: float | None
    reason: str = ""


class Status(msgspec.Struct):
    """Fields that end in `_s` are ages, so that no two clocks need agree."""

    keys: list[KeyStatus]
    devices: list[DeviceStatus]
    waits: list[Wait]
    format: int = 1


def relayed_matchkey(device: str, secret: str) -> str:
    """It names the device, which a client could not otherwise tell from the tracker's others."""
    return f"{RELAYED}{quote(device, safe=':')}:{secret}"


def relayed_device(matchkey: str) -> str:
    return unquote(matchkey.removeprefix(RELAYED).rpartition(":")[0])


def is_welcome(body: bytes) -> bool:
    return NAME.encode() in body


def decode(body: bytes, kind: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except DECODING_ERRORS as error:
        raise ProtocolError(f"its message is malformed: {error}") from None
