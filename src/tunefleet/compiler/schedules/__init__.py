"""Schedules derived from a device's profile. Each module is one family of them."""

from tunefleet.compiler.schedules.base import LoopTemplate, ScheduleTemplate
from tunefleet.compiler.schedules.cpu.conv import DirectConv
from tunefleet.compiler.schedules.cpu.depthwise import DepthwiseConv
from tunefleet.compiler.schedules.cpu.fallback import Fallback
from tunefleet.compiler.schedules.cpu.matmul import TiledMatMul
from tunefleet.compiler.schedules.cpu.rows import RowPasses
from tunefleet.compiler.schedules.cpu.winograd import WinogradConv
from tunefleet.compiler.schedules.gpu.depthwise import GpuDepthwise
from tunefleet.compiler.schedules.gpu.direct import DirectProduct
from tunefleet.compiler.schedules.gpu.fallback import GpuFallback
from tunefleet.compiler.schedules.gpu.rows import GpuRows
from tunefleet.compiler.schedules.gpu.staged import StagedProduct
from tunefleet.compiler.schedules.gpu.winograd import GpuWinograd
from tunefleet.compiler.tasks import Task
from tunefleet.core.hardware import Target

# Stored trials hold only for the code that was timed. Raise one when any recipe's code changes.
_CPU_VERSION, _GPU_VERSION = 2, 3

_FOR_CPUS: tuple[type[ScheduleTemplate], ...] = (
    DirectConv,
    WinogradConv,
    DepthwiseConv,
    TiledMatMul,
    RowPasses,
    Fallback,
)
_FOR_GPUS: tuple[type[ScheduleTemplate], ...] = (
    StagedProduct,
    DirectProduct,
    GpuWinograd,
    GpuDepthwise,
    GpuRows,
    GpuFallback,
)

__all__ = ["LoopTemplate", "ScheduleTemplate", "templates_for", "version_for"]


def version_for(target: Target) -> int:
    return _GPU_VERSION if target.gpu else _CPU_VERSION


def templates_for(task: Task, target: Target) -> dict[str, ScheduleTemplate]:
    """Those that apply, the most promising first."""
    families = _FOR_GPUS if target.gpu else _FOR_CPUS
    return {family.name: family(task, target) for family in families if family.applies(task)}
