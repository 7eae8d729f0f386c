"""The aarch64 runner, kernels and model.so, under qemu-user with Debian's arm64 C library."""

from contextlib import closing

import pytest
from support import arm_board
from support.arrays import assert_same_outputs
from support.networks import depthwise_network
from support.workbench import Workbench

from tunefleet.devices.transports.local import PipeLink
from tunefleet.runtime.binaries import binaries_for


@pytest.mark.skipif(not arm_board.AVAILABLE, reason=arm_board.NEEDS)
def test_a_model_gives_the_right_answer(executor, tmp_path):
    (library := tmp_path / "runner.so").write_bytes(binaries_for("aarch64").runner)
    command = arm_board.runner_command(library, tmp_path)
    with closing(Workbench(executor, lambda: PipeLink.start("qemu", "aarch64", command))) as bench:
        assert bench.target.lanes == 4
        assert_same_outputs(*bench.compare(depthwise_network(tmp_path / "m.onnx")))
