"""Turns OpenCL C into PTX that every NVIDIA driver from CUDA 10.0 on compiles for its own GPU."""

import math
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from tunefleet import toolchain
from tunefleet.wire.gpu import Launch

_VERSION = "ptx63"
# Those that this version of PTX knows. Code for one runs on all that are newer.
_ARCHITECTURES = (50, 52, 53, 60, 61, 62, 70, 72, 75)
_BUILT_INS = Path(__file__).with_name("built_ins.cl")
_MATH = "nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc"


def compile_to_ptx(code: str, architecture: int, launches: Sequence[Launch], scratch: Path) -> str:
    target = max(each for each in _ARCHITECTURES if each <= architecture)
    math_library = metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file(_MATH)
    # The widest load from shared memory needs this.
    code = re.sub(r"^(\s*__local .*\]);$", r"\1 __attribute__((aligned(16)));", code, flags=re.M)
    source = scratch / "kernel.cl"
    source.write_text(_BUILT_INS.read_text() + _conversions(code) + code)
    text = toolchain.compile_ptx(source, f"sm_{target}", _VERSION, Path(str(math_library)))
    for launch in launches:  # or the driver may give each thread more registers than a block has
        entry = rf"(\.entry {launch.function}\([^)]*\))[^{{]*"
        text = re.sub(entry, rf"\1\n.maxntid {math.prod(launch.block)}, 1, 1\n", text)
    return text


def _conversions(code: str) -> str:
    """Of the hundreds that OpenCL has, those that the code uses."""
    lines = []
    for verb, kind, lanes in sorted(set(re.findall(r"\b(as|convert)_([a-z]+)(\d*)\(", code))):
        name = f"{kind}{lanes}"
        converting = f"__builtin_convertvector(value, {name})" if lanes else f"(({name})(value))"
        meaning = f"__builtin_astype(value, {name})" if verb == "as" else converting
        lines.append(f"#define {verb}_{name}(value) {meaning}\n")
    return "".join(lines)
