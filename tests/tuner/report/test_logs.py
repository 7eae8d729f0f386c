"""`tunefleet report` on other tuners' logs."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from logs import auto_scheduler, autotvm, old_autotvm
from support.processes import tunefleet

from tunefleet.core.errors import InputError
from tunefleet.tuner.report.log_records import read_record
from tunefleet.tuner.report.logs import read_log


def saved(folder, lines, ending="\n", start=""):
    (path := folder / "tuning.log").write_bytes((start + ending.join(lines) + ending).encode())
    return path


@pytest.mark.parametrize("record", [autotvm, old_autotvm, auto_scheduler])
@pytest.mark.parametrize(("ending", "start"), [("\n", ""), ("\r\n", "\ufeff"), ("\r", "")])
def test_the_best_of_each_task_and_errors_in_words(tmp_path, record, ending, start):
    lines = [record(0, 0.003), "", record(0, 0.002), record(0, error=6), " ", record(1, error=5)]
    report = read_log(saved(tmp_path, [*lines, record(1, 0.001)[:-9]], ending, start))
    assert [(t.records, t.failed, t.best_ms, t.best_line) for t in report.tasks] == [
        (3, 1, 2, 3),
        (1, 1, None, None),
    ]
    assert report.errors == {"the build timed out": 1, "it gave a wrong answer": 1}
    assert (report.records, report.skipped_lines, report.first_skipped_line) == (4, 1, 7)


def test_a_lost_device_is_told_from_bad_schedules(tmp_path):
    def streaks(failing_share, lost):
        chance = random.Random(0)
        errors = [4 * (chance.random() < failing_share) for _ in range(3000)]
        errors[1000:1000] = [0, *lost, 0]
        lines = [autotvm(0, 0.01, error, at=n) for n, error in enumerate(errors)]
        return read_log(saved(tmp_path, lines)).suspected_losses

    (streak,) = streaks(0.2, [7, 4, 1] * 20)
    assert (streak.records, streak.first_line, streak.last_line) == (40, 1002, 1060)
    assert streaks(0.7, []) == []
    assert streaks(0.1, [1, 2, 5, 6] * 50) == []


def test_a_log_in_which_no_run_passed_shows_no_lost_device(tmp_path):
    path = saved(tmp_path, [autotvm(0, error=7, at=n) for n in range(40)])
    assert read_log(path).suspected_losses == []
    assert "Check that the target suits the device" in tunefleet("report", path).stdout


def test_comments_are_not_damage(tmp_path):
    report = read_log(saved(tmp_path, ["# for the Pi", "  #" + autotvm(0, 1), autotvm(0, 2), "?#"]))
    assert (report.records, report.skipped_lines, report.first_skipped_line) == (1, 1, 4)


def test_the_command(tmp_path):
    lines = [autotvm(0, 0.0015), *(auto_scheduler(1, error=3, at=60 * n) for n in range(31)), "{"]
    path = saved(tmp_path, lines)
    text = tunefleet("report", path, "--html", tmp_path / "page.html").stdout
    assert "AutoTVM and auto_scheduler cannot be applied by today's TVM" in text
    assert "conv2d_nchw.cuda(1x64x56x56, 64x64x3x3, [1,1], float32) for cuda" in text
    assert "Lines 2 to 32: 31 runs in a row failed over 30m, up to the end" in text
    assert "Skipped 1 line with no whole record" in text
    assert "1.50 ms" in (tmp_path / "page.html").read_text()
    (best, _) = json.loads(tunefleet("report", path, "--json").stdout)["tasks"]
    assert best["best_schedule"] == "tile_f=[-1,2,8,1] unroll=512"
    assert "would replace" in tunefleet("report", path, "--html", path).stderr


def test_a_real_metaschedule_database(tmp_path):
    from tvm import s_tir, te
    from tvm.s_tir import meta_schedule as ms
    from tvm.target import Target

    a = te.placeholder((8, 16), name="A")
    schedule = s_tir.Schedule(te.create_prim_func([a, te.compute(a.shape, a, name="B")]))
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    workload = database.commit_workload(schedule.mod)
    arguments = ms.arg_info.ArgInfo.from_entry_func(schedule.mod)
    schedule.fuse(*schedule.get_loops(schedule.get_sblock("B")))
    for times in ([0.004], [1e10], [0.001, 0.003]):
        record = ms.database.TuningRecord(
            schedule.trace, workload, times, Target("llvm"), arguments
        )
        database.commit_tuning_record(record)
    for path in (tmp_path, tmp_path / "database_workload.json"):
        text = tunefleet("report", path).stdout
        assert "workload 0(8x16, 8x16)  2.00 ms        3        3       1" in text
        assert "cannot be applied" not in text


def test_what_is_no_log(tmp_path):
    (path := tmp_path / "log").write_text(autotvm(0, 1), "utf-16")
    with pytest.raises(InputError, match="in UTF-8"):
        read_log(path)
    report = read_log(saved(tmp_path, ["[" * (9 << 20), "[" * 9999, autotvm(0, 1)]))
    assert (report.skipped_lines, report.tasks[0].best_line) == (2, 3)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("eir"), inner),
    max_leaves=5,
)
META_SCHEDULE = '[0, [[[], []], [0.1], {"kind": "llvm"}, [["TENSOR", "float32", [2]]]]]'


@given(
    st.sampled_from([autotvm(0, 1), old_autotvm(0, 1), auto_scheduler(0, 1), META_SCHEDULE]),
    st.data(),
)
def test_any_damage_gives_a_whole_record_or_none(line, data):
    holder, key = [json.loads(line)], 0
    whole = holder
    while holder[key] and isinstance(holder[key], list | dict) and data.draw(st.integers(0, 4)):
        holder = holder[key]
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = data.draw(st.sampled_from(keys))
    holder[key] = data.draw(VALUES)
    if record := read_record(json.dumps(whole[0])):
        assert (record.error is None) == (record.seconds is not None and record.seconds > 0)
        assert isinstance(record.schedule(), str)
