"""A device's heat, load or make never passes for a candidate's speed."""

import asyncio

import pytest
from support.planting import stored_trials, tune_with, until
from support.rack import KERNEL_S, URL


def times(folder):
    return [row["seconds"] for row in stored_trials(folder).values()]


def test_a_slower_device_is_calibrated(executor, rack, one_product, tmp_path):
    rack.add("fast"), rack.add("slow", slowness=3)
    out = tmp_path / "out"

    async def stop_when_both_have_run(tuning):
        await until(lambda: len({row["device"] for row in stored_trials(out).values()} - {""}) == 2)
        tuning.stop_searching()

    tune_with(executor, one_product, out, devices=URL, beside=stop_when_both_have_run)
    assert times(out) == pytest.approx([KERNEL_S] * len(times(out)))


def test_a_faster_device_in_a_later_run_restates_earlier_times(
    executor, rack, one_product, tmp_path
):
    board, out = rack.add("pi", slowness=2), tmp_path / "out"
    before = tune_with(executor, one_product, out, trials=2, devices=URL)
    board.slowness = 1
    after = tune_with(executor, one_product, out, trials=4, devices=URL)
    assert (before.untuned_latency_ms, after.untuned_latency_ms) == pytest.approx((2, 1))


@pytest.mark.parametrize("cools_after_s", [0.4, None])
def test_what_ran_on_a_hot_device_is_measured_again(
    executor, rack, one_product, tmp_path, monkeypatch, cools_after_s
):
    monkeypatch.setattr("tunefleet.measure.calibration._MOST_REST_S", 1)
    board, out, while_hot = rack.add("pi"), tmp_path / "out", []

    def heat(_, image):
        if len(board.candidates) == 3:
            board.slowness = 2
            while_hot.append(image)
            if cools_after_s:
                asyncio.get_running_loop().call_later(cools_after_s, setattr, board, "slowness", 1)

    rack.before_run = heat
    tune_with(executor, one_product, out, trials=8, devices=URL)
    assert times(out) == pytest.approx([KERNEL_S] * 9)
    assert "pi takes 2.00x its usual time" in (out / "tune.log").read_text()


def test_an_unstable_device_is_corrected_for_and_not_waited_for(
    executor, rack, one_product, tmp_path, monkeypatch
):
    monkeypatch.setattr("tunefleet.measure.calibration._MOST_REST_S", 0)
    monkeypatch.setattr("tunefleet.measure.device_worker._BATCH_SIZE", 1)
    board, out = rack.add("pi"), tmp_path / "out"

    def wander(*_):
        board.slowness = 1 + len(board.candidates) if len(board.candidates) <= 3 else 9

    rack.before_run = wander
    tune_with(executor, one_product, out, trials=10, devices=URL)
    assert "pi is unstable" in (out / "tune.log").read_text()
    assert min(times(out)) == pytest.approx(KERNEL_S)
    assert times(out).count(pytest.approx(KERNEL_S)) >= 9


def test_the_model_decides_between_kernels(executor, one_product, tmp_path):
    out = tmp_path / "out"
    result = tune_with(executor, one_product, out, trials=4)
    (kernel,) = result.kernels
    *_, last = (line for line in (out / "tune.log").open() if "leads in the model" in line)
    assert f"[{kernel.schedule}] leads in the model: " in last


def test_a_lucky_time_loses_the_interleaved_comparison(executor, rack, one_product, tmp_path):
    board, out, lucky = rack.add("pi"), tmp_path / "out", []

    def kernel_s(image):
        if not lucky:
            lucky.append(image)
            return 0.9 * KERNEL_S
        return KERNEL_S * (1.5 if image in lucky else 1)

    rack.kernel_s = kernel_s
    result = tune_with(executor, one_product, out, trials=3, devices=URL)
    assert min(times(out)) == pytest.approx(0.9 * KERNEL_S)
    assert result.kernels[0].time_ms == pytest.approx(1)
    compared = board.candidates[5:20]  # after a profiling run, which made-up times cannot serve
    assert len(set(compared)) == 3
    assert compared == compared[:3] * 5
