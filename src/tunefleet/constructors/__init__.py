"""Schedules derived from a device's profile. Each module is one family of them."""

from tunefleet.constructors.base import Constructor, LoopConstructor
from tunefleet.constructors.conv import DirectConv
from tunefleet.constructors.depthwise import DepthwiseConv
from tunefleet.constructors.fallback import Fallback
from tunefleet.constructors.matmul import TiledMatMul
from tunefleet.constructors.rows import RowPasses
from tunefleet.constructors.winograd import WinogradConv
from tunefleet.graph.tasks import Task
from tunefleet.hardware import Target

# Stored trials hold only for the code that was timed. Raise this when any recipe's code changes.
VERSION = 2

_FAMILIES: tuple[type[Constructor], ...] = (
    DirectConv,
    WinogradConv,
    DepthwiseConv,
    TiledMatMul,
    RowPasses,
    Fallback,
)

__all__ = ["VERSION", "Constructor", "LoopConstructor", "constructors_for"]


def constructors_for(task: Task, target: Target) -> dict[str, Constructor]:
    """Those that apply, the most promising first."""
    return {family.name: family(task, target) for family in _FAMILIES if family.applies(task)}
