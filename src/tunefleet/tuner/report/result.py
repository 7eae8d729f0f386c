"""The contents of result.json. This is a public format: fields may be added, but not changed."""

import msgspec
from msgspec import UNSET, UnsetType

FORMAT = 1


class KernelResult(msgspec.Struct, frozen=True):
    """One task's kernel. Its times are for one call, and are None if not measured."""

    name: str
    calls: int
    trials: int
    time_ms: float | None
    untuned_time_ms: float | None
    gflops: float | None
    schedule: str
    fallback_reason: str | None = None
    # Both are unset in a folder from a release that did not record them.
    nodes: tuple[str, ...] | UnsetType = UNSET  # the ONNX nodes that it computes, over all calls
    converts: tuple[str, ...] | UnsetType = UNSET  # the tensors whose layout or type it changes

    @property
    def total_ms(self) -> float:
        return self.calls * (self.time_ms or 0)


class DeviceResult(msgspec.Struct, frozen=True):
    """One device that took part in the tune."""

    name: str
    cpu: str
    architecture: str
    programs_run: int
    emulated: bool
    peak_temperature_c: float | None
    least_battery_percent: float | None
    gpu: str | None


class Result(msgspec.Struct, frozen=True):
    """The outcome of a tune. Times that could not be measured are None."""

    format: int
    verified: bool
    latency_ms: float | None
    untuned_latency_ms: float | None
    onnxruntime_latency_ms: float | None
    wall_s: float
    backend: str
    precision: str
    relative_error: float | None
    threads: int
    trials: dict[str, int]
    device_losses: int
    unverified_reason: str | None
    kernels: list[KernelResult]
    devices: list[DeviceResult]
    seconds_by_phase: dict[str, float]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else float(f"{seconds * 1e3:.5g}")
