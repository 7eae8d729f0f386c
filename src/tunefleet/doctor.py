"""Walks every hop to every free device, and stops at the first that fails."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import replace

from tunefleet.build.workers import LocalExecutor
from tunefleet.checkup import build_canary, check_install
from tunefleet.devices.device import Device
from tunefleet.devices.transports import transport_for
from tunefleet.devices.urls import DeviceUrl
from tunefleet.errors import NoFreeDeviceError, TunefleetError
from tunefleet.hardware import derive_target
from tunefleet.measure.canary import examine
from tunefleet.trail import Hop, Trail

_PATIENCE_S, _PATIENCE_FOR_MORE_S = 5, 1


def diagnose(
    urls: Sequence[DeviceUrl], show: Callable[[Hop], None], note: Callable[[str], None]
) -> TunefleetError | None:
    """Each hop is shown as it ends. Returns the failure of the last, if it failed."""
    try:
        check_install(Trail("", show))
        with closing(LocalExecutor(1)) as executor:
            for url in urls:
                asyncio.run(_walk(url, executor, show, note))
    except TunefleetError as error:
        return error
    return None


async def _walk(
    url: DeviceUrl,
    executor: LocalExecutor,
    show: Callable[[Hop], None],
    note: Callable[[str], None],
) -> None:
    trail = Trail(str(url), show)
    with trail.hop("connection"):
        transport = transport_for(url, note)
    seen = set()
    # Each device is held until the end, so that the next request brings another.
    async with AsyncExitStack() as held:
        for number in range(await transport.count(trail)):
            hops: list[Hop] = []
            try:
                patience_s = _PATIENCE_FOR_MORE_S if number else _PATIENCE_S
                link = await transport.connect(Trail(str(url), hops.append), patience_s)
            except NoFreeDeviceError:
                if number:  # the rest are at work, which is no fault
                    hops.clear()
                    return
                raise
            finally:
                for hop in hops:
                    show(hop)
            device = await Device.open(link, trail, url)
            held.push_async_callback(device.close)
            if (device.name, device.machine) in seen:
                return
            seen.add((device.name, device.machine))
            await examine(
                device, await build_canary(derive_target(device.profile), executor, trail), trail
            )
            if url.gpu is None and not url.is_queued:
                for sibling in device.sibling_gpus:
                    await _walk(replace(url, gpu=sibling), executor, show, note)
