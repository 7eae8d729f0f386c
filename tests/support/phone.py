"""A phone for the real adb: adbd's protocol on loopback, in front of mksh and Toybox."""

import asyncio
import itertools
import os
import signal
import socket
import struct
import subprocess
import threading
from contextlib import suppress

from support.processes import free_port, listens, wait_until
from support.sshd import link_tools, write_script

_HEADER = struct.Struct("<4sIIIII")
_VERSION, _MOST_BYTES = 0x01000001, 1 << 18
_STDIN, _STDOUT, _STDERR, _EXIT, _CLOSE_STDIN = range(5)


class AdbServer:
    """On a port of its own. It looks for no emulators, and so meets only our phones."""

    def __init__(self, processes, folder):
        self.port = free_port()
        self.environment = {
            "ANDROID_ADB_SERVER_PORT": str(self.port),
            "ADB_LOCAL_TRANSPORT_MAX_PORT": "1",
            "ADB_MDNS": "0",
        }
        own = os.environ | self.environment | {"HOME": str(folder)}
        process = processes.start(["adb", "server", "nodaemon"], env=own)
        wait_until(lambda: listens(process.pid, self.port), "adb's server to listen")

    def plug_in(self, phone, state="device"):
        """As an emulator announces itself. adb then finds it again by itself, as over USB."""
        request = f"host:emulator:{phone.port}"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(f"{len(request):04x}{request}".encode())
            connection.recv(1)
        serial, environment = f"emulator-{phone.port - 1}", os.environ | self.environment
        wait_until(
            lambda: (
                f"{serial}\t{state}"
                in subprocess.check_output(["adb", "devices"], env=environment, text=True)
            ),
            f"the phone to be {state}",
        )
        return f"adb://{serial}"


class Phone:
    """`on_crash` is called when a shell's program is killed from within."""

    def __init__(self, folder):
        self.home, self.tools = folder / "home", folder / "tools"
        self.home.mkdir(parents=True)
        link_tools(self.tools, "toybox", "mksh")
        write_script(self.tools / "getprop", "echo 34")
        self.libraries = folder / "lib"  # the host's own, by the names that Android gives them
        self.libraries.mkdir()
        for name, version in (("libc.so", 6), ("libm.so", 6), ("libdl.so", 2)):
            asking = ["cc", f"-print-file-name={name}.{version}"]
            (self.libraries / name).symlink_to(subprocess.check_output(asking, text=True).strip())
        self.state = "device"  # or unauthorized, offline, booting, or wedged until it is rebooted
        self.reboots, self.variables = 0, {}
        self.on_crash = lambda: None
        self._groups, self._connections = set(), set()
        self._loop = asyncio.new_event_loop()
        starting = asyncio.start_server(self._attend, "127.0.0.1", 0)
        self._server = self._loop.run_until_complete(starting)
        self.port = self._server.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def become(self, state, for_s=None):
        """Everything that runs on it ends."""

        async def change():
            self.state = state
            for group in self._groups:
                with suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)
            self._groups.clear()
            for connection in self._connections:
                connection.close()
            if for_s:
                self._loop.call_later(for_s, self.become, "device")

        return asyncio.run_coroutine_threadsafe(change(), self._loop)

    def reboot(self):
        self.reboots += 1
        self.become("booting", for_s=1)

    def close(self):
        self.become("booting").result()
        self._loop.call_soon_threadsafe(self._server.close)

    async def _attend(self, reader, writer):
        self._connections.add(connection := _Connection(self, writer))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while self.state != "booting":
                name, theirs, ours, size, _, _ = _HEADER.unpack(await reader.readexactly(24))
                connection.hear(name, theirs, ours, await reader.readexactly(size))
        connection.close()
        self._connections.remove(connection)

    async def shell(self, channel, command):
        if self.state == "wedged":
            return await channel.send_packet(_EXIT, b"\1")
        process = await asyncio.create_subprocess_exec(
            *(self.tools / "sh", "-c", command),
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            env={"PATH": self.tools, "HOME": self.home, "TMPDIR": self.home}
            | {"LD_LIBRARY_PATH": self.libraries, **self.variables},
            cwd=self.home,
            start_new_session=True,
        )
        self._groups.add(process.pid)

        async def feed():
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while (header := struct.unpack("<BI", await channel.input.readexactly(5)))[
                    0
                ] != _CLOSE_STDIN:
                    data = await channel.input.readexactly(header[1])
                    process.stdin.write(data * (header[0] == _STDIN))
            process.stdin.close()

        async def forward(kind, source):
            while data := await source.read(1 << 16):
                await channel.send_packet(kind, data)

        feeding = asyncio.create_task(feed())
        await asyncio.gather(forward(_STDOUT, process.stdout), forward(_STDERR, process.stderr))
        if await process.wait() == -signal.SIGKILL and process.pid in self._groups:
            self.on_crash()
        feeding.cancel()
        return await channel.send_packet(_EXIT, bytes([process.returncode % 256]))


class _Connection:
    def __init__(self, phone, writer):
        self._phone, self._writer = phone, writer
        self._channels, self._numbers = {}, itertools.count(1)
        self._tasks, self._reversed = set(), []

    def send(self, name, first, second, data=b""):
        magic = int.from_bytes(name, "little") ^ 0xFFFFFFFF
        if not self._writer.is_closing():
            self._writer.write(
                _HEADER.pack(name, first, second, len(data), sum(data), magic) + data
            )

    def close(self):
        self._writer.close()
        for each in (*self._channels.values(), *self._reversed):
            each.close()

    def hear(self, name, theirs, ours, data):
        state, channel = self._phone.state, self._channels.get(ours)
        if name in (b"CNXN", b"AUTH") and state == "unauthorized":
            if (name, theirs) != (b"AUTH", 3):  # a public key waits for the owner to accept it
                self.send(b"AUTH", 1, 0, bytes(20))
        elif name == b"CNXN" and state != "offline":
            self.send(
                b"CNXN", _VERSION, _MOST_BYTES, b"device::ro.product.name=a;features=shell_v2"
            )
        elif name == b"OPEN":
            task = asyncio.create_task(self._serve(self._open(theirs), data.rstrip(b"\0").decode()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)
        elif channel and name == b"OKAY":
            channel.theirs = theirs
            channel.may_send.set()
        elif channel and name == b"WRTE":
            channel.input.feed_data(data)
            self.send(b"OKAY", ours, theirs)
        elif channel and name == b"CLSE":
            self._channels.pop(ours).close()

    def _open(self, theirs):
        channel = _Channel(self, next(self._numbers), theirs)
        self._channels[channel.ours] = channel
        return channel

    async def _serve(self, channel, service):
        self.send(b"OKAY", channel.ours, channel.theirs)
        channel.may_send.set()
        kind, _, rest = service.partition(":")
        if kind.startswith("shell,v2"):
            await self._phone.shell(channel, rest)
        elif kind == "reboot":
            self._phone.reboot()
        elif kind == "tcp":
            with suppress(ConnectionError):
                await channel.join(*await asyncio.open_connection("127.0.0.1", int(rest)))
        elif kind == "reverse":
            if rest.startswith("forward:"):
                await self._reverse(*rest.removeprefix("forward:").split(";"))
            await channel.send(b"OKAY")
        await channel.finish()

    async def _reverse(self, here, there):
        """The phone shares the host's loopback, so a file says which port stands for `here`."""

        async def carry(reader, writer):
            channel = self._open(0)
            self.send(b"OPEN", channel.ours, 0, there.encode() + b"\0")
            await channel.join(reader, writer)
            await channel.finish()

        self._reversed.append(server := await asyncio.start_server(carry, "127.0.0.1", 0))
        (self._phone.home / here).write_text(str(server.sockets[0].getsockname()[1]))


class _Channel:
    def __init__(self, connection, ours, theirs):
        self._connection, self.ours, self.theirs = connection, ours, theirs
        self.input, self.may_send, self._is_closed = asyncio.StreamReader(), asyncio.Event(), False

    def close(self):
        self._is_closed = True
        self.input.feed_eof()
        self.may_send.set()

    async def send(self, data, name=b"WRTE"):
        while not self.may_send.is_set():
            await self.may_send.wait()
        if not self._is_closed:
            self.may_send.clear()
            self._connection.send(name, self.ours, self.theirs, data)

    async def send_packet(self, kind, data):
        await self.send(struct.pack("<BI", kind, len(data)) + data)

    async def finish(self):
        await self.send(b"", b"CLSE")

    async def join(self, reader, writer):
        async def inward():
            while data := await self.input.read(1 << 16):
                writer.write(data)
            writer.close()

        carrying = asyncio.create_task(inward())
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await self.send(data)
        carrying.cancel()
        writer.close()
