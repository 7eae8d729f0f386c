"""The test kernel: a task that any healthy device gets right, on all of its threads.

Its time is also the reference by which a device's pace is judged.
"""

import signal
import statistics

from tunefleet.devices.device import Device
from tunefleet.errors import DeviceError
from tunefleet.graph.ir import Graph
from tunefleet.graph.reading import OLDEST_OPSET
from tunefleet.graph.tasks import Task
from tunefleet.kernels import Constructed
from tunefleet.measure.policy import describe_failure
from tunefleet.tensors import TensorType
from tunefleet.trail import Trail
from tunefleet.wire.runner import Program, Timing, Verdict

_GPU_KNOBS = {"rows": 2, "vectors": 1, "down": 4, "across": 4, "depth": 1, "splits": 1, "slices": 1}
GPU_RECIPE = Constructed("direct", _GPU_KNOBS)
RECIPE = Constructed(
    "matmul", {"rows": 4, "vectors": 2, "chunks": 1, "slices": 1, "unroll": 1, "ahead": 0}
)
_TIMING = Timing(deadline_s=10, window_s=0.012, long_window_s=0.012)
_LOADER_REFUSAL = "cannot load the program"  # as runtime/c/loader.c words it


class UnhealthyError(DeviceError):
    pass


def make_task() -> Task:
    graph = Graph(OLDEST_OPSET)
    left, right = (graph.tensor(TensorType((rows, 128), "float32")) for rows in (256, 128))
    graph.inputs = {left: left, right: right}
    graph.outputs = {"result": graph.apply("MatMul", left, right)}
    return Task(graph, frozenset([right]))


async def examine(
    device: Device, canary: Program, trail: Trail | None = None, timed: bool = True
) -> float:
    """The kernel's mean time: unlike a quantile, it shows what other programs take of the cores."""
    trail = trail or Trail()
    with trail.hop("upload") as hop:
        await device.upload(canary)
        hop.detail = f"{sum(len(blob.data) for blob in canary.blobs) >> 10} KiB"
    with trail.hop("run"):
        ended = await device.run(canary, _TIMING if timed else Timing(_TIMING.deadline_s))
    failure = f"{device.name} failed the test kernel: {describe_failure(ended, _TIMING)}"
    with trail.hop("load") as hop:
        if _LOADER_REFUSAL in ended.stderr:
            raise UnhealthyError(failure)
        hop.detail = "the test kernel loads"
    with trail.hop("run") as hop:
        if ended.signal == signal.SIGILL:
            raise UnhealthyError(failure, "Leave --target out: it asks for too new a processor")
        if ended.verdict in (Verdict.CRASHED, Verdict.TIMED_OUT, Verdict.NOT_COMPILED):
            raise UnhealthyError(failure)
        hop.detail = "on the GPU" if device.profile.gpu else f"on {canary.threads} threads"
    with trail.hop("right answer") as hop:
        if ended.verdict == Verdict.WRONG:
            raise UnhealthyError(failure)
        hop.detail = "it matches ONNX Runtime"
    return statistics.fmean(ended.seconds)
