"""Boards that run the TVM that was built on them years ago."""

import sys

import pytest
from support import old_server
from support.planting import CRASHING, outcomes, plant, tune_with
from support.processes import tunefleet


def start(processes, version, folder):
    server = processes.listener([sys.executable, old_server.__file__, version], cwd=folder)
    return f"rpc://127.0.0.1:{server.port}"


def test_a_tune_in_the_old_encoding(executor, processes, one_product, tmp_path):
    planter, url = plant(executor, tmp_path, CRASHING, 1), start(processes, "0.15", tmp_path)
    result = tune_with(planter, one_product, tmp_path / "out", trials=4, devices=url)
    assert (outcomes(result), result.device_losses) == ({"ok": 3, "crashed": 1}, 0)
    assert result.verified


@pytest.mark.parametrize("version", ["0.6", "0.7"])
def test_older_ones_are_refused_by_name(processes, one_product, tmp_path, version):
    url = start(processes, version, tmp_path)
    refused = tunefleet("tune", one_product, "-o", tmp_path / "out", "--device", url)
    assert refused.returncode == 2
    assert f"runs TVM {version}, which is too old. Use --device ssh://127.0.0.1" in refused.stderr
