"""Reads the devices for `lend` and `watch`: one from the flags, or many from a TOML file."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tunefleet.core.errors import InputError
from tunefleet.device.urls import DeviceUrl, parse_url, read_recovery_settings
from tunefleet.net.protocol.tracker import is_usable_key

_FORMAT = 1
_MOST_BYTES = 1 << 20
_MOST_DEVICES = 100
_SCHEMES = {"lend": ("ssh", "adb", "qemu", "local"), "watch": ("ssh", "adb")}


class Entry(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    """One device's settings, unchecked: a `[[device]]` table, or the flags of the same names."""

    url: str | None = None
    key: str | None = None
    setup: str | None = None
    server: str | None = None
    allow_reboot: bool | None = None
    power_cycle: str | None = None
    boot_time: str | float | None = None
    backend: str | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    device: list[Entry] = []
    format: int = _FORMAT


@dataclass(frozen=True)
class DeviceEntry:
    """One device's settings, checked and parsed."""

    url: DeviceUrl
    key: str
    setup: str | None
    server: str | None


def read_listing(command: str, flags: Entry, file: Path | None) -> list[DeviceEntry]:
    """Returns the devices for `command`. With a file, the flags are defaults for its devices."""
    if bool(file) == bool(flags.url):
        raise InputError(f"`{command}` takes a device's URL or --file, and not both")
    if not file:
        return [_check(command, flags)]
    devices = []
    for number, entry in enumerate(_read_file(file), start=1):
        given = {k: v for k, v in msgspec.structs.asdict(entry).items() if v is not None}
        try:
            devices.append(_check(command, msgspec.structs.replace(flags, **given)))
            if [str(each.url) for each in devices].count(url := str(devices[-1].url)) > 1:
                raise InputError(f"{url} is listed twice")
        except InputError as error:
            raise InputError(f"{file}, device {number}: {error.cause}", error.fix) from None
    return devices


def _read_file(file: Path) -> list[Entry]:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        text = file.read_text(encoding="utf-8-sig")
        if (place := text.find("\N{NO-BREAK SPACE}")) >= 0:  # as web pages leave in what is copied
            raise ValueError(f"line {text.count(chr(10), 0, place) + 1} has a no-break space")
        listing = msgspec.toml.decode(text, type=_File)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        fix = "It must be TOML in UTF-8, with a [[device]] table for each device"
        raise InputError(f"cannot read {file}: {error}", fix) from None
    if listing.format != _FORMAT:
        raise InputError(f"{file} has the format {listing.format}", "Upgrade tunefleet")
    if not 0 < len(listing.device) <= _MOST_DEVICES:
        raise InputError(f"{file} must have from 1 to {_MOST_DEVICES} [[device]] tables")
    return listing.device


def _check(command: str, entry: Entry) -> DeviceEntry:
    if not entry.url or entry.key is None:
        raise InputError(f"the {'key' if entry.url else 'url'} is missing")
    url, schemes = parse_url(entry.url, backend=entry.backend or "cpu"), _SCHEMES[command]
    if url.scheme not in schemes:
        raise InputError(f"cannot {command} {url}", f"Give a URL for {', '.join(schemes)}")
    if not is_usable_key(entry.key):
        raise InputError(f"the key {entry.key[:40]!r} is not one short word")
    if command == "lend" and entry.server:
        raise InputError("`server` is for `tunefleet watch`: a lent device needs none")
    if command == "watch" and entry.backend:
        raise InputError("`backend` is for `tunefleet lend`")
    if url.gpu is not None:
        raise InputError(f"cannot {command} {url}", "Leave ?gpu out: whoever borrows it chooses")
    recovery_settings = read_recovery_settings(
        bool(entry.allow_reboot), entry.power_cycle, entry.boot_time
    )
    return DeviceEntry(
        replace(url, recovery_settings=recovery_settings), entry.key, entry.setup, entry.server
    )
