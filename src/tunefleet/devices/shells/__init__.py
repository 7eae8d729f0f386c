"""Ways to a device's own `sh`, which is all that a bare device needs to have."""

from tunefleet.devices.shells.adb import AdbShell
from tunefleet.devices.shells.base import Shell
from tunefleet.devices.shells.ssh import SshShell
from tunefleet.devices.urls import DeviceUrl

__all__ = ["Shell", "shell_for"]


def shell_for(url: DeviceUrl) -> Shell:
    return AdbShell(url) if url.scheme == "adb" else SshShell(url)
