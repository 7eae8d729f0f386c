"""What one tune found serves the user's next ones."""

import msgspec
import pytest
from models import Builder
from support.planting import FAST_AND_WRONG, c_kernel, is_health_check, outcomes, tune_with
from support.rack import URL

from tunefleet.compiler.builder.jobs import Build
from tunefleet.compiler.recipes import Untuned
from tunefleet.tuner.store.winners import Winner

pytestmark = pytest.mark.slow


def schedules(result):
    return [kernel.schedule for kernel in result.kernels]


def test_known_tasks_take_no_trials_until_asked_again(executor, small_model, tmp_path, capsys):
    first = tune_with(executor, small_model, tmp_path / "first", trials=6)
    known = tune_with(executor, small_model, tmp_path / "second", use_cache=True)
    assert (outcomes(known), known.verified, schedules(known)) == ({}, True, schedules(first))
    assert known.untuned_latency_ms == pytest.approx(first.untuned_latency_ms)
    assert "2 of 2 tasks are known" in capsys.readouterr().err
    again = tune_with(executor, small_model, tmp_path / "second", trials=3, use_cache=True)
    assert outcomes(again) == {"ok": 3}
    assert outcomes(tune_with(executor, small_model, tmp_path / "cold", trials=3)) == {"ok": 3}


def test_another_model_searches_only_its_new_tasks(executor, one_product, tmp_path):
    tune_with(executor, one_product, tmp_path / "first", trials=2)
    m = Builder()
    hidden = m.op("MatMul", m.input(24, 64), m.normal(64, 96))
    other = m.save(tmp_path / "other.onnx", m.op("MatMul", hidden, m.normal(96, 8)))
    result = tune_with(executor, other, tmp_path / "second", trials=4, use_cache=True)
    assert [kernel.trials for kernel in result.kernels] == [1, 4]


def test_a_damaged_entry_is_unknown_and_a_wrong_one_is_dropped(
    executor, bench, one_product, tmp_path, own_cache
):
    tune_with(executor, one_product, tmp_path / "first", trials=2)
    (entry,) = own_cache.glob("winners-1/*/*")
    entry.write_bytes(entry.read_bytes()[:100])
    second = tune_with(executor, one_product, tmp_path / "second", trials=2, use_cache=True)
    assert outcomes(second) == {"ok": 2}

    winner = msgspec.msgpack.decode(entry.read_bytes(), type=Winner)
    wrong = c_kernel(FAST_AND_WRONG, winner.kernel, bench.target, tmp_path).kernel
    entry.write_bytes(msgspec.msgpack.encode(msgspec.structs.replace(winner, kernel=wrong)))
    third = tune_with(executor, one_product, tmp_path / "third", use_cache=True)
    assert third.verified
    assert "made the whole model wrong" in third.kernels[0].fallback_reason
    assert not entry.exists()


def test_a_tune_ends_when_its_tasks_have_stalled(
    executor, rack, one_product, tmp_path, monkeypatch
):
    monkeypatch.setattr("tunefleet.tuner.search.allocation._MOST_TO_STALL", 5)
    rack.add("pi")
    result = tune_with(executor, one_product, tmp_path / "out", devices=URL, use_cache=True)
    assert 6 <= result.trials["ok"] <= 6 + 8  # and those that were under way


def test_the_same_code_is_run_once(executor, rack, one_product, tmp_path, monkeypatch):
    monkeypatch.setattr("tunefleet.tuner.search.loop._UNTUNED_SHARE", -1)
    board, built = rack.add("pi"), []

    class SameCode:
        slots, abandon_jobs = 1, executor.abandon_jobs

        async def run(self, job, deadline_s):
            if isinstance(job, Build) and job.recipe != Untuned() and not is_health_check(job):
                built.append(job)
                job = built[0]
            return await executor.run(job, deadline_s)

    result = tune_with(SameCode(), one_product, tmp_path / "out", trials=5, devices=URL)
    assert outcomes(result) == {"ok": 5}
    assert len(board.candidates) == 3  # the one kernel, a profiling run and the model
