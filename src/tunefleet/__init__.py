"""Turns an ONNX model into the fastest verified code for a device.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunefleet.errors import InputError, TunefleetError

if TYPE_CHECKING:
    from tunefleet.api import load, tune
    from tunefleet.scripts.builder import Builder
    from tunefleet.scripts.kernel import tune_kernel
    from tunefleet.scripts.runner import Runner

__all__ = ["Builder", "InputError", "Runner", "TunefleetError", "load", "tune", "tune_kernel"]
_HOMES = {
    "Builder": "scripts.builder",
    "Runner": "scripts.runner",
    "load": "api",
    "tune": "api",
    "tune_kernel": "scripts.kernel",
}


def __getattr__(name: str) -> Any:
    """Loads on first use, so that commands start quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
