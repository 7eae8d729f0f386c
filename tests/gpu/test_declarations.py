"""Our own declarations of the drivers' functions, held against their makers' headers."""

import subprocess

import pytest
from support.cuda import HEADERS

from tunefleet.runtime.binaries import SOURCES

_CHECKS = """
#define SAME_TYPE(name, type) _Static_assert(__builtin_types_compatible_p(name, type), #name);
#define SAME_VALUE(name, value) _Static_assert(name == value, #name);
#define SAME_FUNCTION(result, name, ...) SAME_TYPE(__typeof__(&name), result (*)(__VA_ARGS__))
{api}_TYPES(SAME_TYPE) {api}_CONSTANTS(SAME_VALUE) {api}_FUNCTIONS(SAME_FUNCTION)
"""
_INCLUDES = {
    "cuda": "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n",
    "opencl": "#define CL_TARGET_OPENCL_VERSION 300\n#include <CL/cl.h>\n#include <CL/cl_ext.h>\n",
}


def complaints(api, declarations):
    source = _INCLUDES[api] + declarations + _CHECKS.format(api=api.upper())
    command = ["cc", "-fsyntax-only", "-w", f"-I{HEADERS}", "-xc", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True).stderr


@pytest.mark.parametrize(
    ("api", "right", "wrong"),
    [
        ("cuda", "CUdeviceptr *, size_t", "CUdeviceptr *, unsigned"),
        ("opencl", "0x1282", "0x1281"),
    ],
)
def test_they_match(api, right, wrong):
    declarations = (SOURCES / f"backends/{api}_api.h").read_text()
    assert complaints(api, declarations) == ""
    assert "static assertion failed" in complaints(api, declarations.replace(right, wrong))
