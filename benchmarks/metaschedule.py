"""One `tune_tir` script with TVM's builder and runner, and with ours, on the same candidates.

    python benchmarks/metaschedule.py [--trials 128]

Run it on an idle machine. It prints a Markdown table, and exits 1 if a target is missed.
Stock gets three settings in its favour: every core, builds that skip the slow import of
tensor_intrin, and rounds of 32 trials.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout

import tvm
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

import tunefleet

MOST_RATIO = 1 / 3
PHASES = ("SendToBuilder", "SendToRunner", "JoinRunnerFutures")


def matmul():
    a, b = te.placeholder((128, 384), name="A"), te.placeholder((384, 384), name="B")
    return te.create_prim_func([a, b, topi.matmul(a, b)])


def convolution():
    x, w = te.placeholder((1, 32, 32, 32), name="X"), te.placeholder((64, 32, 3, 3), name="W")
    return te.create_prim_func([x, w, topi.nn.conv2d_nchw(x, w, 1, 1, 1)])


def stock_builder():
    def build(module, target, _params):
        import tvm

        strip = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        return tvm.driver.build(strip(module), target=target)

    return ms.builder.LocalBuilder(f_build=build)


def tune(function, target, trials, make_builder, make_runner):
    """The seconds of building and of running, set-up included, and each candidate's own time."""
    started = time.perf_counter()
    builder, runner = make_builder(), make_runner()
    setting_up_s = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as work, ms.Profiler() as profile:
        database = ms.tune_tir(
            function,
            target,
            work,
            trials,
            num_trials_per_iter=32,
            strategy="replay-trace",  # which no measurement steers
            cost_model="random",
            num_tuning_cores=1,  # or the threads would race for the seeds
            builder=builder,
            runner=runner,
            seed=1,
        )
    build_s, *run_s = (float(profile.get()[phase]) for phase in PHASES)
    records = database.get_all_tuning_records()
    times = {str(each.trace): statistics.fmean(map(float, each.run_secs)) for each in records}
    return build_s + setting_up_s, sum(run_s), times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=128)
    trials, cores = parser.parse_args().trials, len(os.sched_getaffinity(0))
    os.environ["TVM_NUM_THREADS"] = str(cores)
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": cores})

    print("| Kernel | Stock: build + run | Ours: build + run | Ratio | Ratio of kernel times |")
    print("| --- | --- | --- | --- | --- |")
    ratios = []
    for make in (matmul, convolution):
        with redirect_stdout(sys.stderr):
            *stock, theirs = tune(make(), target, trials, stock_builder, ms.runner.LocalRunner)
            *mine, ours = tune(make(), target, trials, tunefleet.Builder, tunefleet.Runner)
        if ours.keys() != theirs.keys():
            sys.exit("the two tunes did not get the same candidates")
        ratios.append(sum(mine) / sum(stock))
        agreement = statistics.median(ours[trace] / theirs[trace] for trace in ours)
        spent = [f"{build_s:.1f} + {run_s:.1f} s" for build_s, run_s in (stock, mine)]
        print(f"| {make.__name__} | {' | '.join(spent)} | {ratios[-1]:.2f} | {agreement:.2f} |")
    sys.exit(0 if max(ratios) <= MOST_RATIO else 1)


if __name__ == "__main__":
    main()
