"""Many devices and clients in one process, each with a connection of its own to the tracker.

The devices enrol, beat and acknowledge as `tunefleet serve` does, and the clients come to the
relay as TVM's do. Each RPC session ends as soon as the two have greeted each other.
"""

import asyncio
import json
import socket
import struct

from tunefleet.net.protocol import fleet, rpc, tracker
from tunefleet.net.protocol.tracker import Code, frame

# Closing with a reset leaves no TIME_WAIT behind, which would use up the loopback's ports.
RESET_ON_CLOSE = struct.pack("ii", 1, 0)


async def dial(port, greeting):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
    writer.write(greeting)
    return reader, writer


async def read_sized(reader):
    return await reader.readexactly(struct.unpack("<i", await reader.readexactly(4))[0])


async def control(port):
    reader, writer = await dial(port, struct.pack("<i", tracker.MAGIC))
    await reader.readexactly(4)
    return reader, writer


async def device(port, number):
    reader, writer = await control(port)
    writer.write(frame([Code.ENROL, fleet.Enrolment("board", f"board-{number}:9090", 9090)]))
    await read_sized(reader)

    async def beat():
        while True:
            await asyncio.sleep(fleet.BEAT_S)
            writer.write(frame(fleet.Beat()))

    async def answer():
        while True:
            if ticket := json.loads(await read_sized(reader)).get("ticket"):
                data, reply = await dial(port, rpc.greeting(f"server:{ticket}"))
                if await data.read(4096):
                    reply.write(rpc.greeting("server:board"))
                    await data.read()
                reply.close()

    await asyncio.gather(beat(), answer())


async def client(port, connection, granted):
    reader, writer = connection
    while True:
        writer.write(frame([Code.REQUEST, "board", "", 1]))
        matchkey = json.loads(await read_sized(reader))[1][2]
        data, session = await dial(port, rpc.greeting(f"client:{matchkey}"))
        assert await data.readexactly(4) == struct.pack("<i", rpc.MAGIC)
        session.close()
        granted()


def simulate(port, devices, waiting, milestones, mark):
    """Calls `mark` as the count of grants reaches each milestone, and ends at the last."""

    async def run():
        finished, grants = asyncio.Event(), 0

        def granted():
            nonlocal grants
            grants += 1
            if grants in milestones:
                mark()
            if grants == milestones[-1]:
                finished.set()

        connections = [await control(port) for _ in range(devices + waiting)]
        actors = [client(port, each, granted) for each in connections]
        tasks = [asyncio.create_task(actor) for actor in (finished.wait(), *actors)]
        for number in range(devices):
            await asyncio.sleep(0.002)
            tasks.append(asyncio.create_task(device(port, number)))
        done, _ = await asyncio.wait(tasks, timeout=600, return_when=asyncio.FIRST_COMPLETED)
        assert all(task.result() for task in done) and finished.is_set()

    asyncio.run(run())
