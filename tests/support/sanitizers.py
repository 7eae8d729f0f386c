"""Compiles our C code with sanitizers, which abort at the first fault."""

import subprocess

from tunefleet.runtime.binaries import SOURCES
from tunefleet.runtime.toolchain import C_FLAGS

# Sanitizers built before Linux 6.5 cannot cope with its wider address randomisation.
_FIXED_ADDRESSES = ["setarch", "-R"]


def compile_with(sanitizers, program, *sources):
    """Returns the command that runs it."""
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g", f"-I{SOURCES}"]
    subprocess.run(["cc", *C_FLAGS, *flags, *sources, "-o", program, "-lm", "-pthread"], check=True)
    return [*_FIXED_ADDRESSES, str(program)]
