"""What the tracker knows, and the instructions that it gives its shell."""

from dataclasses import dataclass, field
from enum import Enum

from tunefleet.net.protocol.tracker import Grant, Info


class Health(Enum):
    """Whether a device answers, which is apart from whether anyone holds it."""

    RESPONSIVE = "responsive"
    UNRESPONSIVE = "unresponsive"
    OFFLINE = "offline"


@dataclass(eq=False, slots=True)
class Peer:
    """One control connection."""

    host: str
    trusted: bool = False
    heard_at: float = 0.0
    poll_gap_s: float | None = None  # set once a stock server shows that it polls while idle
    info: Info | None = None
    devices: dict[str, "Device"] = field(default_factory=dict)  # by key; a proxy has several
    requests: set["Request"] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Device:
    """It outlives its connections, and so does its history."""

    key: str
    host: str
    name: str
    ours: bool
    peer: Peer | None = None
    health: Health = Health.OFFLINE
    health_since: float = 0.0
    last_fault: tuple[str, float] | None = None
    unreported_loss: str | None = None
    grants: int = 0
    faults: int = 0
    temperature_c: float | None = None
    leases: list["Lease"] = field(default_factory=list)
    # Stock servers: what they have offered, by matchkey, and who took the last offer.
    offers: dict[str, Grant] = field(default_factory=dict)
    # Someone who reaches it without the relay, and since when.
    direct_holder: tuple[str, float] | None = None
    lendable: bool = False
    is_aside: bool = False  # its server is setting it up, or bringing it back
    is_drained: bool = False

    @property
    def is_held(self) -> bool:
        return bool(self.leases or self.direct_holder) if self.ours else not self.offers

    @property
    def is_in_service(self) -> bool:
        return self.health == Health.RESPONSIVE and not (self.is_aside or self.is_drained)

    @property
    def is_free(self) -> bool:
        return self.is_in_service and not self.is_held


@dataclass(eq=False, slots=True)
class Request:
    peer: Peer
    key: str
    rank: tuple[float, int]  # the greatest goes first
    arrived_at: float
    lease: "Lease | None" = None


class Stage(Enum):
    SUMMONED = "summoned"  # the server has yet to acknowledge
    GRANTED = "granted"  # the client has yet to come
    ACTIVE = "active"


@dataclass(eq=False, slots=True)
class Lease:
    """One relayed RPC session, from the choice of a device to its end."""

    device: Device
    request: Request
    stage: Stage
    secret: str  # the server's ticket, and then the client's matchkey
    since: float
    offer: Grant | None = None  # where a stock server is to be dialled
    idle_since: float | None = None


@dataclass(frozen=True)
class Answer:
    """Tell a client where to go: to a stock server, or with this matchkey to the relay."""

    peer: Peer
    where: Grant | str


@dataclass(frozen=True)
class Summon:
    peer: Peer
    ticket: str
    client: str
    borrows: bool


@dataclass(frozen=True)
class Revoke:
    """Close a lease's connections."""

    lease: Lease
    reason: str


@dataclass(frozen=True)
class Drop:
    peer: Peer
    reason: str


@dataclass(frozen=True)
class Note:
    text: str


Instruction = Answer | Summon | Revoke | Drop | Note
