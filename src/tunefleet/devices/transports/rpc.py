"""`rpc://`: the runner as a library inside a TVM RPC server."""

import asyncio
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunefleet.devices.transports.base import MAX_REPLY_BYTES
from tunefleet.devices.urls import DeviceUrl
from tunefleet.errors import DeviceError, InputError
from tunefleet.hardware import ARCHITECTURES
from tunefleet.net.stream import Stream
from tunefleet.runtime.binaries import binaries_for
from tunefleet.trail import Hop, Trail
from tunefleet.wire import rpc
from tunefleet.wire.binary import ProtocolError


class RpcTransport:
    def __init__(self, url: DeviceUrl) -> None:
        self._url = url

    async def count(self, trail: Trail) -> int:
        return 1

    async def connect(self, trail: Trail, patience_s: float | None = None) -> "RpcLink":
        address = self._url.address
        with trail.hop("connection"):
            stream = await Stream.dial(f"the TVM server at {address}", *address)
        return await _DirectLink(str(address), stream).open(self._url.key, trail)


class RpcLink:
    architecture: str
    _step: rpc.Handle

    def __init__(self, name: str, stream: Stream) -> None:
        self.name = name
        self._stream = stream
        self._pending: asyncio.Future[bytes] | None = None

    async def open(self, key: str, trail: Trail) -> "RpcLink":
        try:
            with self._hop(trail, "connection") as hop:
                await self._greet(key)
                hop.detail = f"{self._stream.name} answers"
            with self._hop(trail, "TVM generation") as hop:
                await self._check_generation()
                hop.detail = "0.22 or newer"
            with self._hop(trail, "architecture"):
                await self._load_runner(trail)
        except BaseException:
            await self.close()
            raise
        return self

    async def exchange(self, request: bytes) -> bytes:
        try:
            reply = await self._call(self._step, request)
        except (ProtocolError, rpc.RemoteError) as error:
            raise DeviceError(f"{self._stream.name} failed: {error}") from None
        if not isinstance(reply, bytes):
            raise DeviceError(f"{self._stream.name} did not pass on the runner's reply")
        return reply

    async def lost_tracker(self) -> bool:
        return False

    async def close(self) -> None:
        """A stock server never listens again if its client leaves in the middle of a packet."""
        try:
            if self._pending:
                with suppress(DeviceError):
                    await self._pending
                    await self._stream.send(rpc.shutdown())
        finally:
            self._stream.close()

    @contextmanager
    def _hop(self, trail: Trail, name: str) -> Iterator[Hop]:
        with trail.hop(name) as hop:
            try:
                yield hop
            except (ProtocolError, rpc.RemoteError) as error:
                raise DeviceError(f"{self._stream.name} failed: {error}") from None

    def _wrong_key(self) -> Exception:
        return DeviceError(f"{self._stream.name} has forgotten the tracker's grant", "Try again")

    async def _greet(self, key: str) -> None:
        stream = self._stream
        try:
            await stream.send(rpc.greeting(f"client:{key}"))
            code = await stream.receive_number("i")
        except DeviceError as error:
            raise DeviceError(
                str(error), "It is busy with another client, or is no TVM server"
            ) from None
        if code == rpc.WRONG_KEY:
            raise self._wrong_key()
        if code != rpc.MAGIC:
            raise InputError(
                f"{self.name} is not a TVM RPC server", "Check the URL's port and scheme"
            )
        await stream.receive_sized("i", rpc.MAX_GREETING_BYTES)

    async def _check_generation(self) -> None:
        with suppress(rpc.OldServerError):
            rpc.check_initialised(await self._round_trip(rpc.init_server()))
            if rpc.decode_return(await self._round_trip(rpc.get_global("ffi.SystemLib"))):
                return
        raise InputError(f"{self._stream.name} runs TVM 0.21 or older", "Upgrade it to TVM 0.27")

    async def _load_runner(self, trail: Trail) -> None:
        """A server does not tell its architecture, but only the right library loads there."""
        upload, load, find = [
            await self._function(f"tvm.rpc.server.{name}")
            for name in ("upload", "load_module", "ModuleGetFunction")
        ]
        refusals = []
        for architecture in sorted(ARCHITECTURES, key=lambda name: name != platform.machine()):
            file = f"tunefleet-runner-{architecture}.so"
            binaries = await asyncio.to_thread(binaries_for, architecture)
            with self._hop(trail, "upload"):
                await self._call(upload, file, binaries.runner)
            try:
                module = await self._call(load, file)
            except rpc.RemoteError as error:
                refusals.append(f"  {architecture}: {str(error).strip().splitlines()[-1:]}")
                continue
            step = await self._call(find, module, "step", False)
            if not isinstance(step, rpc.Handle):
                raise ProtocolError("it loaded the runner, but cannot find its function")
            self.architecture, self._step = architecture, step
            return
        problem = f"{self._stream.name} is not Linux with glibc on a supported architecture:"
        raise InputError("\n".join([problem, *refusals]))

    async def _function(self, name: str) -> rpc.Handle:
        handle = rpc.decode_return(await self._round_trip(rpc.get_global(name)))
        if not isinstance(handle, rpc.Handle):
            raise ProtocolError(f"it lacks the function {name}")
        return handle

    async def _call(self, function: rpc.Handle, *arguments: rpc.Value) -> rpc.Value:
        return rpc.decode_return(await self._round_trip(rpc.call(function, *arguments)))

    async def _round_trip(self, packet: bytes) -> bytes:
        async def whole() -> bytes:
            await self._stream.send(packet)
            return await self._stream.receive_sized("Q", MAX_REPLY_BYTES)

        self._pending = asyncio.ensure_future(whole())
        return await asyncio.shield(self._pending)


class _DirectLink(RpcLink):
    def _wrong_key(self) -> Exception:
        return InputError(
            f"{self._stream.name} expects another key",
            "Give the server's --key as in rpc://HOST:PORT/KEY or, if it is registered with a "
            "tracker, use tracker://HOST:PORT/KEY",
        )
