"""Ways to a device's own `sh`, which is all that a bare device needs to have."""

from tunefleet.device.shells.adb import AdbShell
from tunefleet.device.shells.base import Shell
from tunefleet.device.shells.ssh import SshShell
from tunefleet.device.urls import DeviceUrl

__all__ = ["Shell", "shell_for"]


def shell_for(url: DeviceUrl) -> Shell:
    return AdbShell(url) if url.scheme == "adb" else SshShell(url)
