"""The fleet's page, its JSON, and its metrics for Prometheus. All of it is read-only."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tunefleet.fleet.tracker import views
from tunefleet.fleet.tracker.activity import PERIOD_S, PERIODS, Activity, Use
from tunefleet.fleet.tracker.state import Tracker
from tunefleet.net.protocol.fleet import DeviceState
from tunefleet.net.status import explain_waits
from tunefleet.net.tasks import race
from tunefleet.net.web import WebPort

ROUTES = ("/status.json", "/metrics", "/healthz")
_SAMPLE_S = 0.5
_FILES = {
    "/": ("fleet/tracker/page/fleet.html", "text/html"),
    "/fleet.js": ("fleet/tracker/page/fleet.js", "text/javascript"),
    "/fleet.css": ("fleet/tracker/page/fleet.css", "text/css"),
    "/theme.css": ("tuner/report/templates/theme.css", "text/css"),
}
_STATES = [state.value for state in DeviceState if state != DeviceState.UNKNOWN]


class FleetPage:
    """The HTTP handlers of `--web-port`, and the collector that Prometheus's client calls."""

    def __init__(self, tracker: Tracker, activity: Activity, port: int) -> None:
        self._tracker, self._activity, self._port = tracker, activity, port
        self._json: bytes | None = None  # kept between samples, however many are watching

    async def serve(self, port: WebPort) -> None:
        routes = [web.get(path, _file(*source)) for path, source in _FILES.items()]
        routes += map(web.get, ROUTES, (self._status, self._metrics, self._health))
        await race(port.serve(routes), self._keep_sampling())

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_S)
            self._activity.sample(self._tracker, time.monotonic())
            self._json = None

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _status(self, _: web.Request) -> web.Response:
        self._json = self._json or msgspec.json.encode(self._describe(time.monotonic()))
        return web.Response(body=self._json, content_type="application/json")

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    def _describe(self, now: float) -> dict[str, Any]:
        uses, events = self._activity.uses, self._activity.events
        described = msgspec.structs.asdict(explain_waits(views.status(self._tracker, now)))
        described["devices"] = [
            msgspec.structs.asdict(shown) | {"use": uses.get(device, Use()).shares()}
            for device, shown in views.devices(self._tracker, now)
        ]
        recent = [
            {"number": self._activity.event_count - back, "age_s": round(now - at, 1), "text": text}
            for back, (at, text) in enumerate(events)
        ]
        described |= {"use_period_s": PERIOD_S, "use_periods": PERIODS}
        return described | {"events": recent, "port": self._port}

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics. Devices with one name, as those behind a proxy, count as one."""
        now = time.monotonic()
        status, devices = views.status(self._tracker, now), views.devices(self._tracker, now)
        states = Counter({(each.key, state): 0 for each in status.keys for state in _STATES})
        states.update((each.key, each.state) for each in status.devices)
        grants, held, faults = Counter[Any](), Counter[Any](), Counter[Any]()
        for device, _ in devices:
            grants[which := (device.key, device.name)] += device.grants
            faults[which] += device.faults
            held[which] += round(self._activity.uses.get(device, Use()).held_s)
        waiting = {(each.key,): each.pending for each in status.keys}
        longest = {(wait.key,): wait.longest_s for wait in reversed(status.waits)}
        celsius = {(d.key, d.name): d.temperature_c for d in status.devices if d.temperature_c}
        gauge, counter, each = GaugeMetricFamily, CounterMetricFamily, ("key", "device")
        for kind, name, meaning, labels, values in (
            (gauge, "devices", "Devices by state", ("key", "state"), states),
            (gauge, "waiting_requests", "Requests in the queue", ("key",), waiting),
            (gauge, "longest_wait_seconds", "The oldest request's age", ("key",), longest),
            (gauge, "device_temperature_celsius", "The processor's temperature", each, celsius),
            (counter, "device_grants", "RPC sessions granted", each, grants),
            (counter, "device_faults", "Crashes, timeouts and losses", each, faults),
            (counter, "device_held_seconds", "Time in use", each, held),
        ):
            family = kind(f"tunefleet_{name}", meaning, labels=labels)
            for labelled, value in values.items():
                family.add_metric(labelled, value or 0)
            yield family


def _file(path: str, kind: str) -> Handler:
    text = resources.files("tunefleet").joinpath(path).read_text("utf-8")

    async def send(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=kind)

    return send
