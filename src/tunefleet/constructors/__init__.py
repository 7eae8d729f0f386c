"""Schedules derived from a device's profile. Each module is one family of them."""

from tunefleet.constructors.base import Constructor, LoopConstructor
from tunefleet.constructors.conv import DirectConv
from tunefleet.constructors.depthwise import DepthwiseConv
from tunefleet.constructors.fallback import Fallback
from tunefleet.constructors.gpu.depthwise import GpuDepthwise
from tunefleet.constructors.gpu.direct import DirectProduct
from tunefleet.constructors.gpu.fallback import GpuFallback
from tunefleet.constructors.gpu.rows import GpuRows
from tunefleet.constructors.gpu.staged import StagedProduct
from tunefleet.constructors.gpu.winograd import GpuWinograd
from tunefleet.constructors.matmul import TiledMatMul
from tunefleet.constructors.rows import RowPasses
from tunefleet.constructors.winograd import WinogradConv
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target

# Stored trials hold only for the code that was timed. Raise one when any recipe's code changes.
_CPU_VERSION, _GPU_VERSION = 2, 3

_FOR_CPUS: tuple[type[Constructor], ...] = (
    DirectConv,
    WinogradConv,
    DepthwiseConv,
    TiledMatMul,
    RowPasses,
    Fallback,
)
_FOR_GPUS: tuple[type[Constructor], ...] = (
    StagedProduct,
    DirectProduct,
    GpuWinograd,
    GpuDepthwise,
    GpuRows,
    GpuFallback,
)

__all__ = ["Constructor", "LoopConstructor", "constructors_for", "version_for"]


def version_for(target: Target) -> int:
    return _GPU_VERSION if target.gpu else _CPU_VERSION


def constructors_for(task: Task, target: Target) -> dict[str, Constructor]:
    """Those that apply, the most promising first."""
    families = _FOR_GPUS if target.gpu else _FOR_CPUS
    return {family.name: family(task, target) for family in families if family.applies(task)}
