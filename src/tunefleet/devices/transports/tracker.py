"""`tracker://`: every TVM server that is registered under a key."""

from contextlib import closing

from tunefleet.devices.transports.rpc import RpcLink
from tunefleet.devices.transports.stream import Stream
from tunefleet.devices.urls import DeviceUrl
from tunefleet.errors import DeviceError, InputError
from tunefleet.wire import tracker
from tunefleet.wire.binary import ProtocolError, pack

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
        return await RpcLink.open(*grant)

    async def _ask(self, message: list[object], queued: bool = False) -> bytes:
        with closing(await Stream.dial("the tracker", self._url.host, self._url.port)) as stream:
            try:
                await stream.send(pack("i", tracker.MAGIC))
                magic = await stream.receive_number("i")
            except DeviceError as error:
                raise DeviceError(f"{error}. If it is a TVM server, use rpc://") from None
            if magic != tracker.MAGIC:
                raise InputError(f"{self._url.address} is not a TVM tracker. Check the URL's port")
            await stream.send(tracker.frame(message))
            if queued:
                stream.silence_limit_s = None
            return await stream.receive_sized("i", tracker.MAX_FRAME_BYTES)
