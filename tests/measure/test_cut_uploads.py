"""A link that cuts every connection after so many bytes."""

import re
import signal
from collections import Counter
from contextlib import closing

import pytest
from models import Builder
from support import brief_timing
from support.cable import Cable
from support.fleet import start_server, wait_for_log
from support.planting import (
    CRASHING,
    FAST_AND_WRONG,
    outcomes,
    plant,
    read_result,
    tune_with,
    until,
)

from tunefleet.device.transports.rpc import RpcLink
from tunefleet.measure.requests import RequestQueue

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    """A trial uploads 4 MB of weights, and so does the finished model."""
    m = Builder()
    return m.save(tmp_path / "m.onnx", m.op("MatMul", m.input(1, 1024), m.normal(1024, 1024)))


@pytest.fixture
def cable(processes, tmp_path, monkeypatch):
    monkeypatch.setattr("tunefleet.measure.pool._RECONNECT_S", 0.05)
    (tmp_path / "board").mkdir()
    with monkeypatch.context() as on_board:
        on_board.setenv("TMPDIR", str(tmp_path / "board"))
        server = start_server(processes, None)
    with closing(Cable(server.port)) as cable:
        cable.url = f"rpc://127.0.0.1:{cable.port}/board"
        yield cable


def test_uploads_resume_and_the_tune_ends_verified(executor, cable, model, tmp_path):
    cable.cuts_after_bytes, out = 3_000_000, tmp_path / "out"
    result = tune_with(executor, model, out, trials=2, devices=cable.url)
    assert (outcomes(result), result.verified) == ({"ok": 2}, True)
    assert result.device_losses >= 2
    assert "keeps cutting uploads: resuming each" in (out / "tune.log").read_text()
    assert not list(tmp_path.glob("board/tunefleet-parts-*"))


def test_cuts_in_small_uploads_blame_once_at_most_and_ban_none(
    executor, cable, one_product, tmp_path, monkeypatch
):
    """A small library goes in one request with the order to run it, until a device is lost."""
    planter, out = plant(executor, tmp_path, {2: FAST_AND_WRONG, 3: CRASHING}), tmp_path / "out"
    exchange, lose, cuts, blames = RpcLink.exchange, RequestQueue.lose, Counter(), []

    async def cut_each_twice(link, request):
        for image in planter.images:
            if image in request and cuts[image] < 2:
                cuts[image] += 1
                cable.drop_connections()
        return await exchange(link, request)

    def note_blame(queue, request, cause, blamed):
        blames.append(blamed)
        lose(queue, request, cause, blamed)

    monkeypatch.setattr(RpcLink, "exchange", cut_each_twice)
    monkeypatch.setattr(RequestQueue, "lose", note_blame)
    result = tune_with(planter, one_product, out, trials=5, devices=cable.url)
    assert (outcomes(result), result.device_losses) == ({"ok": 3, "wrong": 1, "crashed": 1}, 4)
    assert sum(blames) <= 1


@pytest.mark.parametrize("limit", [250_000, 650_000])
@pytest.mark.long_cases("250000")
def test_a_link_too_poor_to_gain_is_given_up_and_named(executor, cable, model, tmp_path, limit):
    """The first lets no health check through, and the second no piece after that."""

    async def worsen(tuning):
        await until(lambda: tuning.has_begun)
        cable.cuts_after_bytes = limit

    result = tune_with(executor, model, tmp_path / "out", 2, cable.url, 5, worsen)
    assert not result.verified
    assert re.search(
        r"uploads to it are cut|upload of 4.\d MB to \S+ was cut", result.unverified_reason
    )


@pytest.mark.long
def test_sigterm_ends_a_tune_whose_uploads_crawl(processes, cable, model, tmp_path):
    cable.cuts_after_bytes, out = 1_000_000, tmp_path / "out"
    tune = processes.start([*brief_timing.COMMAND, "tune", model, "-o", out, "--device", cable.url])
    wait_for_log(tune, "keeps cutting uploads")
    tune.send_signal(signal.SIGTERM)
    tune.wait(60)
    assert "Traceback" not in tune.log.read_text()
    result = read_result(out)
    assert result["verified"] or "keeps cutting uploads" in result["unverified_reason"]
