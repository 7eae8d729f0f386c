"""`tracker://`: every TVM server that is registered under a key."""

from contextlib import closing

from tunefleet.devices.transports.rpc import RpcLink
from tunefleet.devices.urls import DeviceUrl
from tunefleet.errors import DeviceError, InputError
from tunefleet.net.addresses import Address
from tunefleet.net.dialling import TrackerClient, dial_tracker_port
from tunefleet.wire import fleet, tracker
from tunefleet.wire.binary import ProtocolError

_PRIORITY = 1  # as TVM's own clients


class TrackerTransport:
    def __init__(self, url: DeviceUrl) -> None:
        self._url = url

    async def count(self) -> int:
        try:
            counts = tracker.count_devices(await self._ask([tracker.Code.SUMMARY]))
        except ProtocolError as error:
            raise DeviceError(str(error)) from None
        if self._url.key not in counts:
            known = (
                f"its keys are {', '.join(map(repr, sorted(counts)))}" if counts else "it has none"
            )
            raise InputError(
                f"the tracker at {self._url.address} has no device under the key "
                f"{self._url.key!r}; {known}. Correct the URL, or start a server with that --key"
            )
        return counts[self._url.key]

    async def connect(self) -> RpcLink:
        request = [tracker.Code.REQUEST, self._url.key, "", _PRIORITY]
        try:
            grant = tracker.decode_grant(await self._ask(request, queued=True))
        except ProtocolError as error:
            raise DeviceError(str(error)) from None
        if not (self._url.token or grant.matchkey.startswith(fleet.RELAYED)):
            return await RpcLink.dial(Address(grant.host, grant.port), grant.matchkey)
        # The way that reached the tracker reaches its relay, whatever it thinks its address is.
        stream = await dial_tracker_port(self._url.address, self._url.token)
        name = fleet.relayed_device(grant.matchkey)
        stream.name = f"{name} behind {stream.name}"
        return await RpcLink.open(name, stream, grant.matchkey)

    async def _ask(self, message: list[object], queued: bool = False) -> bytes:
        with closing(await TrackerClient.connect(self._url.address, self._url.token)) as client:
            if queued:
                client.stream.silence_limit_s = None
            return await client.ask(*message)
