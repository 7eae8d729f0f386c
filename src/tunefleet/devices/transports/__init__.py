"""One module for each URL scheme."""

from collections.abc import Callable

from tunefleet.devices.transports.base import Link, Transport
from tunefleet.devices.transports.local import LocalTransport
from tunefleet.devices.transports.rpc import RpcTransport
from tunefleet.devices.transports.tracker import TrackerTransport
from tunefleet.devices.urls import DeviceUrl

__all__ = ["Link", "Transport", "transport_for"]

_TRANSPORTS: dict[str, Callable[[DeviceUrl], Transport]] = {
    "local": LocalTransport,
    "rpc": RpcTransport,
    "tracker": TrackerTransport,
}


def transport_for(url: DeviceUrl) -> Transport:
    return _TRANSPORTS[url.scheme](url)
