"""The aarch64 runner, kernels and model.so, under qemu-user with Debian's arm64 C library."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from support.arrays import assert_same_outputs
from support.networks import depthwise_network
from support.workbench import Workbench

from tunefleet import toolchain
from tunefleet.devices.transports.local import PipeLink
from tunefleet.runtime.binaries import binaries_for

SYSROOT = Path("/usr/aarch64-linux-gnu")


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and (SYSROOT / "lib/Scrt1.o").exists()),
    reason="needs qemu-user and libc6-dev-arm64-cross",
)
def test_a_model_gives_the_right_answer(executor, tmp_path):
    (library := tmp_path / "runner.so").write_bytes(binaries_for("aarch64").runner)
    host = toolchain.compile_c(Path(__file__).with_name("host.c"), "aarch64", tmp_path / "host.o")
    parts = [SYSROOT / "lib" / name for name in ("Scrt1.o", "crti.o", "crtn.o", "libc.so.6")]
    loader = "--dynamic-linker=/lib/ld-linux-aarch64.so.1"
    linking = ["ld.lld", "-pie", loader, "--allow-shlib-undefined", host, library, *parts]
    toolchain._zig(tmp_path / "host", *linking)
    command = ["qemu-aarch64", "-L", str(SYSROOT), str(tmp_path / "host")]
    with closing(Workbench(executor, lambda: PipeLink.start("qemu", "aarch64", command))) as bench:
        assert bench.target.lanes == 4
        assert_same_outputs(*bench.compare(depthwise_network(tmp_path / "m.onnx")))
