"""Starts the runner over ssh or adb, on a device that has a shell and nothing of ours installed.

- `ssh.py`: ssh start-up. It has the command line, its options, and the errors for a failed login.
- `adb.py`: the same for Android's adb.
- `base.py`: `Shell`, the interface of both, which opens `sh` on the device. Read this first.
- `install.py`: the scripts that detect the platform, upload the runner and start it.

`device/transports/bare.py` drives the start-up. These import `device/urls.py`, `net` and `core`.
"""

from tunefleet.device.shells.adb import AdbShell
from tunefleet.device.shells.base import Shell
from tunefleet.device.shells.ssh import SshShell
from tunefleet.device.urls import DeviceUrl

__all__ = ["Shell", "shell_for"]


def shell_for(url: DeviceUrl) -> Shell:
    return AdbShell(url) if url.scheme == "adb" else SshShell(url)
