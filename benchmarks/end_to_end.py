"""Tune models from nothing, and set the results beside ONNX Runtime's and stock MetaSchedule's.

    python benchmarks/end_to_end.py [--seeds 3] [--most-budget 10m] [--keep FOLDER] [MODEL ...]

Run it on an idle machine. It takes some hours, prints Markdown, and exits 1 if a target is missed.
With --keep it goes on from the runs that the folder has.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

from peak import peak_gflops
from tuned_runs import STOCK_MODEL, Runs

from tunefleet.core.quantities import parse_duration

# Model, budget in seconds, the most ratio to ONNX Runtime, and whether it is a headline figure.
TARGETS = [
    ("resnet18", 60, 1.25, True),
    ("resnet18", 600, 0.8, True),
    ("minilm", 600, 0.9, True),
    ("mobilenet", 600, 1.0, False),
    ("unet", 600, 1.0, False),
    ("resnet50", 600, 1.0, False),
]
MOST_BYTES, MOST_KNOWN_S, MOST_SUM_ERROR = 4e9, 20, 0.1
LEAST_SPEEDUP, LEAST_TRIAL_RATE = 50, 10
CURVE_S = (15, 30, 60, 120, 300, 600, 1200, 1800, 3600)


def ratio(run):
    return run["seconds"] / run["reference_s"]


def kernel_sum(run):
    """Of the model's latency."""
    total_ms = sum(k["calls"] * k["time_ms"] for k in run["report"]["kernels"])
    return total_ms / 1e3 / run["seconds"]


def median(runs, key):
    return statistics.median(key(run) if callable(key) else run[key] for run in runs)


def table(title, columns, rows):
    print(f"\n### {title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def report_latency(tuned, stock):
    def cells(runs):
        ratios = ", ".join(f"{ratio(run):.2f}" for run in runs)
        times = (f"{median(runs, key) * 1e3:.3g} ms" for key in ("seconds", "reference_s"))
        return f"{median(runs, 'wall_s'):.0f} s", f"{median(runs, 'trials'):.0f}", *times, ratios

    rows = [(name, *cells(runs), most) for (name, _, most, _), runs in tuned.items()]
    rows += [(f"{STOCK_MODEL}, stock", *cells([stock]), "")] if stock else []
    columns = "Model", "Wall time", "Trials", "Tuned", "ONNX Runtime", "Ratio, by seed", "Target"
    table("Latency", columns, rows)
    return all(median(runs, ratio) <= most for (_, _, most, _), runs in tuned.items())


def report_costs(tuned, known):
    rows, met = [], True
    for name, again in known.items():
        runs = [run for (model, *_), done in tuned.items() if model == name for run in done]
        peak, known_s, total = (
            max(run["peak"] for run in runs),
            again["wall_s"],
            again["sum_in_turns"],
        )
        reported = ", ".join(f"{kernel_sum(run):.2f}" for run in runs)
        rows.append((name, f"{peak / 1e9:.1f} GB", f"{known_s:.0f} s", f"{total:.2f}", reported))
        met &= peak < MOST_BYTES and known_s < MOST_KNOWN_S and abs(total - 1) <= MOST_SUM_ERROR
    sums = "Sum of kernels / model, in turns", "As each tune reported"
    table("Costs", ("Model", "Peak memory", "Tuned again, when known", *sums), rows)
    budgets = ((budget_s, run) for (_, budget_s, *_), done in tuned.items() for run in done)
    return met and all(run["wall_s"] <= 1.1 * budget_s for budget_s, run in budgets)


def report_race(quick, longest, stock):
    """`quick` are tunes that had a small part of stock's time."""
    speedup = stock["wall_s"] / max(run["wall_s"] for run in quick)
    rates = [median(runs, lambda run: run["trials"] / run["wall_s"]) for runs in (longest, [stock])]
    rows = [
        (
            "Wall time",
            f"{median(quick, 'wall_s'):.0f} s",
            f"{stock['wall_s']:.0f} s",
            f"1/{speedup:.0f}",
        ),
        (
            "Ratio by then",
            ", ".join(f"{ratio(run):.2f}" for run in quick),
            f"{ratio(stock):.2f}",
            "",
        ),
        ("Trials a second", *(f"{rate:.2f}" for rate in rates), f"{rates[0] / rates[1]:.1f}x"),
    ]
    table(f"Against stock, on {STOCK_MODEL}", ("", "tunefleet", "Stock", "Ratio"), rows)
    is_as_fast = median(quick, ratio) <= ratio(stock)
    return is_as_fast and speedup >= LEAST_SPEEDUP and rates[0] >= LEAST_TRIAL_RATE * rates[1]


def report_curves(labelled):
    def cell(run, wall_s):
        best_s = min((s for at, s in run["curve"] if at <= wall_s), default=math.inf)
        is_over = any(run["wall_s"] <= earlier < wall_s for earlier in CURVE_S)
        return "" if is_over else f"{best_s * 1e3:.3g}" if best_s < math.inf else "-"

    rows = [(label, *(cell(run, s) for s in CURVE_S)) for label, run in labelled.items()]
    table(
        "Best so far: the sum of the kernels' best times alone, in ms",
        ("Model", *(f"{s} s" for s in CURVE_S)),
        rows,
    )


def report_kernels(name, run, peak):
    """Winograd's method does less arithmetic than is counted, so it can pass 100%."""
    rows = [
        (
            k["name"],
            k["calls"],
            f"{k['time_ms']:.3g} ms",
            f"{k['gflops'] / peak:.0%}",
            k["schedule"],
        )
        for k in sorted(run["report"]["kernels"], key=lambda k: -k["calls"] * k["time_ms"])
    ]
    table(
        f"Kernels of {name}",
        ("Kernel", "Calls", "Time", f"Of {peak:.0f} GFLOP/s", "Schedule"),
        rows,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3, help="for the headline figures")
    parser.add_argument("--most-budget", type=parse_duration, default="10m", help="for one tune")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("models", nargs="*", default=[name for name, *_ in TARGETS])
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - {name for name, *_ in TARGETS}:
        parser.error(f"there is no target for {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs((arguments.keep or Path(scratch)).absolute())
        runs.folder.mkdir(parents=True, exist_ok=True)
        peak = peak_gflops(len(os.sched_getaffinity(0)), Path(scratch))
        tuned = {
            (name, min(budget_s, round(arguments.most_budget)), *rest): []
            for name, budget_s, *rest in TARGETS
            if name in arguments.models
        }
        stock = runs.stock() if STOCK_MODEL in arguments.models else None
        for seed in range(arguments.seeds):
            for (name, budget_s, _, is_headline), done in tuned.items():
                if is_headline or not seed:
                    done.append(runs.ours(name, budget_s, seed))
        longest = {name: done for (name, *_), done in tuned.items()}
        known = {name: runs.ours(name, 600, 0, known=True) for name in longest}
        met = [report_latency(tuned, stock), report_costs(tuned, known)]
        curves = {name: done[0] for name, done in longest.items()}
        if stock:
            budget_s = int(0.9 * stock["wall_s"] / LEAST_SPEEDUP)
            quick = [runs.ours(STOCK_MODEL, budget_s, seed) for seed in range(arguments.seeds)]
            met.append(report_race(quick, longest[STOCK_MODEL], stock))
            curves[f"{STOCK_MODEL}, stock"] = stock
    report_curves(curves)
    for name, done in longest.items():
        report_kernels(name, done[0], peak)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
