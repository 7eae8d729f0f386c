"""The ways to a device's runner, by URL scheme."""

from collections.abc import Callable
from dataclasses import replace

from tunefleet.device.transports.bare import BareTransport
from tunefleet.device.transports.base import Link, Transport
from tunefleet.device.transports.local import LocalTransport
from tunefleet.device.transports.qemu import QemuTransport
from tunefleet.device.transports.rpc import RpcTransport
from tunefleet.device.transports.tracker import TrackerTransport
from tunefleet.device.urls import DeviceUrl

__all__ = ["Link", "Transport", "transport_for"]

_TRANSPORTS: dict[str, type[Transport]] = {
    "adb": BareTransport,
    "local": LocalTransport,
    "qemu": QemuTransport,
    "rpc": RpcTransport,
    "ssh": BareTransport,
    "tracker": TrackerTransport,
}


def transport_for(url: DeviceUrl, note: Callable[[str], None] = lambda _: None) -> Transport:
    """`note` tells the user of anything slow."""
    return _TRANSPORTS[url.scheme](replace(url, gpu=None), note)
