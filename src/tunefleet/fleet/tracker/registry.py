"""Keeps the list of known devices, with each one's connection and its faults."""

from collections.abc import Callable, Iterable, Iterator

from tunefleet.core.binary import ProtocolError
from tunefleet.fleet.tracker.records import Device, Health, Peer
from tunefleet.net.addresses import Address

MAX_KEYS_PER_PEER = 64
_MOST_OFFLINE = 1024
_FORGOTTEN_AFTER_S = 24 * 3600
# The Android app reconnects within 6 s of each RPC session, which is no fault.
_RECONNECT_GRACE_S = 15


class Registry:
    """Every device that the tracker knows, including those that have lately gone offline.

    A device that reconnects gets its old record back, even under another key, so its history and
    its drain are kept.
    """

    def __init__(self, note: Callable[[str], None], protected_keys: Iterable[str]) -> None:
        self.protected_keys = set(protected_keys)  # those under which a token holder has served
        self._note = note
        self._devices: dict[tuple[str, bool], list[Device]] = {}  # by host and kind of server
        self._offline: dict[Device, None] = {}  # the oldest first

    def __iter__(self) -> Iterator[Device]:
        return iter([device for alike in self._devices.values() for device in alike])

    def check_key(self, peer: Peer, key: str) -> None:
        if key in self.protected_keys and not peer.trusted:
            raise ProtocolError(f"the key {key!r} belongs to servers that hold the token")

    def attach(self, peer: Peer, key: str, name: str | Address, ours: bool, now: float) -> Device:
        """Marks a device as connected through `peer`, and returns its old record or a new one.

        A stock server may take any offline record with its host and key, because the Android app
        can come back on another port.
        """
        self.check_key(peer, key)
        if len(peer.devices) >= MAX_KEYS_PER_PEER:
            raise ProtocolError(f"it serves {MAX_KEYS_PER_PEER} keys, which is the limit")
        alike = self._devices.setdefault((peer.host, ours), [])
        absent = [device for device in alike if device.peer is None]
        namesakes = [device for device in absent if device.name == str(name)]
        known = (
            [device for device in namesakes if device.key == key]
            or [device for device in namesakes if not device.leases]
            or [device for device in absent if device.key == key and not ours]
        )
        device = known[0] if known else Device(key, peer.host, str(name), ours)
        if not known:
            device.is_drained = any(d.is_drained and d.name == device.name for d in alike)
            alike.append(device)
        if not device.unreported_loss or device.key != key:
            self._note(f"{name} joined under the key {key!r}")
        self._offline.pop(device, None)
        device.key, device.name, device.peer, device.unreported_loss = key, str(name), peer, None
        device.health, device.health_since = Health.RESPONSIVE, now
        peer.devices[key] = device
        return device

    def detach(self, device: Device, fault: str | None, now: float) -> None:
        """Marks a device as offline. A stock server's fault is recorded only after a delay."""
        device.peer, device.direct_holder, device.lendable = None, None, False
        device.temperature_c = None
        device.offers.clear()
        device.health, device.health_since = Health.OFFLINE, now
        self._offline[device] = None
        if not fault:
            self._note(f"{device.name} is offline")
        elif device.ours:
            self.blame(device, fault, now)
        else:
            device.unreported_loss = fault
        alike = self._devices[device.host, device.ours]
        # The devices behind a proxy share its name, and differ in their keys.
        successors = [
            other
            for other in alike
            if other.peer and other.name == device.name and (other.ours or other.key == device.key)
        ]
        if successors:  # it came back before its old connection was seen to be dead
            successors[0].last_fault = successors[0].last_fault or device.last_fault
            self._forget(device)
        elif len(self._offline) > _MOST_OFFLINE:
            self._forget(next(iter(self._offline)))

    def blame(self, device: Device, fault: str, when: float) -> None:
        device.last_fault, device.faults = (fault, when), device.faults + 1
        self._note(f"{device.name}: {fault}")

    def age_absences(self, now: float) -> None:
        """Records a fault for stock servers that did not return, and forgets long-gone devices."""
        for device in list(self._offline):
            if device.unreported_loss and now - device.health_since > _RECONNECT_GRACE_S:
                self.blame(device, device.unreported_loss, device.health_since)
                device.unreported_loss = None
            if now - device.health_since > _FORGOTTEN_AFTER_S and not device.is_drained:
                self._forget(device)

    def _forget(self, device: Device) -> None:
        del self._offline[device]
        identity = (device.host, device.ours)
        self._devices[identity].remove(device)
        if not self._devices[identity]:
            del self._devices[identity]
