"""The ways to start the runner on a device and exchange messages with it, by URL scheme.

- `base.py`: the `Transport` and `Link` interfaces. Read this first.
- `local.py`, `qemu.py`: a process on this machine.
- `bare.py`: `ssh://` and `adb://`, through `device/shells`.
- `pipe.py`: the link that those use, over a process's standard input and output.
- `rpc.py`, `tracker.py`: a library loaded into a TVM RPC server, dialled directly or found through
  a tracker.

They import `device/shells`, `device/urls.py`, `runtime`, `net` and `core`.
"""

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
    """Returns the transport for a URL. `note` is called with a message before a slow step."""
    return _TRANSPORTS[url.scheme](replace(url, gpu=None), note)
