# Made by tunefleet.
"""Runs the model.so beside this file. It needs only NumPy.

import model
outputs = model.run({"x": array})  # arrays, in the model's output order
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import platform
import struct
import sys
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
# In model.so, the description follows this and ends with NUL.
MARKER = b"\0tunefleet model: "
_NO_MEMORY = "the model ran out of memory"


def describe(library: Path) -> Any:
    """What a model.so says of itself, read without loading it."""
    if not library.stat().st_size:
        raise ValueError(f"{library} is empty. Copy it again")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] == b"\x7fELF" and _is_cut_off(data):
            raise ValueError(f"{library} is cut off, or is still being copied. Copy it again")
        start = data.find(MARKER)
        if start < 0:
            raise ValueError(f"{library} was not made by tunefleet")
        description = json.loads(data[start + len(MARKER) : data.find(b"\0", start + 1)])
    if description["format"] > FORMAT:
        raise ValueError(f"{library} was made by a newer tunefleet. Use the model.py beside it")
    return description


def _is_cut_off(data: mmap.mmap) -> bool:
    """An ELF file ends with its table of sections. Loading half of one would kill the process."""
    if len(data) < 64:
        return True
    start, size, count = struct.unpack_from("<40xQ10xHH" if data[4] == 2 else "<32xI10xHH", data)
    end = start + size * count
    return len(data) < end or (count > 0 and not any(data[end - size : end]))


def _this_processor() -> tuple[str, set[str], bool]:
    """A 64-bit ARM kernel describes itself, even to a 32-bit Python."""
    architecture, features = platform.machine(), set(Path("/proc/cpuinfo").read_text().split())
    if architecture.startswith(("arm", "aarch64")) and ctypes.sizeof(ctypes.c_void_p) == 4:
        architecture = "armv7"
        features |= {"neon", "vfpv4"} if "asimd" in features else set()
    return architecture, features, hasattr(sys, "getandroidapilevel")


def check_processor(description: Any, architecture: str, features: set[str], android: bool) -> None:
    lacking = sorted(set(description["features"]) - features)
    if description["architecture"] != architecture:
        problem = f"{description['architecture']}, but this is {architecture}"
    elif description.get("android", False) != android:
        problem = "Linux, but this is Android" if android else "Android, but this is not"
    elif lacking:
        problem = f"a processor with {', '.join(lacking)}, which this one lacks"
    else:
        return
    raise ValueError(f"the model was tuned for {problem}. Run it on its device, or tune it again")


def conform(description: Any, inputs: Mapping[str, Any]) -> list[Any]:
    """The inputs as contiguous arrays of the model's types, in its order."""
    names = [entry["name"] for entry in description["inputs"]]
    if sorted(inputs) != sorted(names):
        raise ValueError(f"the model's inputs are {names}, but it was given {list(inputs)}")
    return [_conform(entry, np.asarray(inputs[entry["name"]])) for entry in description["inputs"]]


def _conform(entry: Any, array: Any) -> Any:
    name, shape, dtype = entry["name"], tuple(entry["shape"]), np.dtype(entry["dtype"])
    if shape not in (array.shape, (1, *array.shape)):
        raise ValueError(f"the input {name!r} must have the shape {shape}, not {array.shape}")
    if array.dtype != dtype:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype) if array.dtype.kind in "biuf" else None
        if converted is None or (dtype.kind != "f" and not np.array_equal(converted, array)):
            raise ValueError(
                f"the input {name!r} must be {dtype}; its {array.dtype} values do not fit"
            )
        array = converted
    return np.ascontiguousarray(array)


class Model:
    """Calls from several threads take turns."""

    def __init__(self, library: Path, gpu: int = 0) -> None:
        self._description = description = describe(library)
        check_processor(description, *_this_processor())
        # The system's loader remembers names, and would give back a model since tuned again.
        with tempfile.TemporaryDirectory() as folder:
            alias = Path(folder, f"model-{uuid.uuid4().hex}.so")
            alias.symlink_to(library.resolve())
            loaded = ctypes.CDLL(str(alias))
        self._run, self._error = loaded.tunefleet_run, loaded.tunefleet_error
        self._error.restype = ctypes.c_char_p
        loaded.tunefleet_use_gpu(gpu)
        self._outputs = [
            (entry["shape"], np.dtype(entry["dtype"])) for entry in description["outputs"]
        ]
        unload = weakref.finalize(self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(loaded._handle))
        unload.atexit = False

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Takes arrays by input name, and returns arrays in the model's output order."""
        arrays = conform(self._description, inputs)
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        if self._run(_pointers(arrays), _pointers(outputs)):
            error = self._error().decode(errors="replace")
            raise (MemoryError if error == _NO_MEMORY else RuntimeError)(error)
        return outputs


def _pointers(arrays: list[Any]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


def load(folder: str | os.PathLike[str] | None = None, gpu: int = 0) -> Model:
    return Model(Path(folder or Path(__file__).parent, "model.so"), gpu)


_beside_this_file = lru_cache(maxsize=1)(load)


def run(inputs: Mapping[str, Any]) -> list[Any]:
    return _beside_this_file().run(inputs)
