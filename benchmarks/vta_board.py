"""Builds the stand-in for VTA's driver, and runs streams on it from Python."""

import ctypes
from pathlib import Path

import numpy as np

from tunefleet.device.transports.local import this_platform
from tunefleet.runtime import toolchain
from tunefleet.runtime.binaries import SOURCES, binaries_for
from tunefleet.runtime.formats.vta import Buffer, Opcode, encode_shape, encode_stream

_PAGE = 4096


def build_driver(folder, platform=None, slowness=0, passes_for_real=False):
    """A run also sleeps for `slowness` times its simulated time."""
    platform, source = platform or this_platform(), folder / "board.c"
    settings = f'#define FOLDER "{folder}"\n#define SLOWNESS {slowness}\n'
    settings += f"#define PASSES_FOR_REAL {passes_for_real:d}\n"
    text = Path(__file__).with_suffix(".c").read_text()
    source.write_text(settings + text.replace('"accelerators/', f'"{SOURCES}/accelerators/'))
    parts = binaries_for(platform).parts(["vta_simulator", "vta_units"])
    for name, content in parts.items():
        (folder / name).write_bytes(content)
    own = toolchain.compile_c(source, platform, folder / "board.o")
    library = toolchain.link([own, *(folder / name for name in parts)], folder / "libvta.so")
    for name in parts:  # Among them are empty libraries with the system's names.
        (folder / name).unlink()
    return library


class Board:
    """Any library with the driver's functions."""

    def __init__(self, library):
        self._driver = driver = ctypes.CDLL(str(library))
        driver.VTAMemAlloc.restype = driver.VTADeviceAlloc.restype = ctypes.c_void_p
        self._device = ctypes.c_void_p(driver.VTADeviceAlloc())
        if hasattr(driver, "VTASimulatorCycles"):
            driver.VTASimulatorCycles.restype = ctypes.c_uint64
            driver.VTASimulatorRefusal.restype = ctypes.c_char_p

    @property
    def cycles(self):
        return self._driver.VTASimulatorCycles()

    def run(self, shape, stream, memory):
        """`memory` has bytes for each buffer, from which its addresses count. Gives OUT's."""
        driver, starts, size = self._driver, {}, 16 * len(stream)
        for buffer, content in memory.items():
            starts[buffer] = size = size + -size % _PAGE
            size += len(content)
        whole = ctypes.c_void_p(driver.VTAMemAlloc(ctypes.c_size_t(size), 1))
        base = driver.VTAMemGetPhyAddr(whole)

        def relocated(instruction):
            if instruction & 7 > Opcode.STORE or (buffer := instruction >> 7 & 7) not in starts:
                return instruction
            return instruction + ((base + starts[buffer]) // shape.element_bytes(buffer) << 26)

        parts = {0: encode_stream(map(relocated, stream))}
        for start, content in (parts | {starts[b]: each for b, each in memory.items()}).items():
            ctypes.memmove(whole.value + start, content, len(content))
        if hasattr(driver, "VTASimulatorConfigure"):
            driver.VTASimulatorConfigure(encode_shape(shape))
        failed = driver.VTADeviceRun(self._device, base, len(stream), 1000)
        result = ctypes.string_at(whole.value + starts[Buffer.OUT], len(memory[Buffer.OUT]))
        driver.VTAMemFree(whole)
        if failed:
            raise RuntimeError(driver.VTASimulatorRefusal().decode())
        return np.frombuffer(result, np.int8)


def layer_memory(tiling, uops):
    """Random operands for a tiled layer."""
    random = np.random.default_rng(0)
    memory = {buffer: random.bytes(size) for buffer, size in tiling.memory_bytes.items()}
    return memory | {Buffer.UOP: np.array(uops, "<u4").tobytes()}
