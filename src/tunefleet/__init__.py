"""Turns an ONNX model into the fastest verified code for a device.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from typing import TYPE_CHECKING, Any

from tunefleet.errors import InputError, TunefleetError

if TYPE_CHECKING:
    from tunefleet.api import load, tune

__all__ = ["InputError", "TunefleetError", "load", "tune"]


def __getattr__(name: str) -> Any:
    """Loads on first use, so that commands start quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tunefleet import api

    return getattr(api, name)
