"""Renders a report as one HTML page, which needs no script and no other file."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jinja2

from tunefleet.core.quantities import format_duration, format_time
from tunefleet.tuner.report.sections import Section

_MOST_TICKS = 5
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)


class Chart(NamedTuple):
    """An SVG path and the ticks of both axes, in percent of the plot from its top left."""

    path: str
    across: list[tuple[float, str]]
    down: list[tuple[float, str]]


def report_page(sections: Sequence[Section]) -> str:
    loader = jinja2.PackageLoader("tunefleet.tuner.report")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return pages.get_template("report.html").render(sections=sections, chart=_chart)


def _chart(curve: Sequence[tuple[float, float]]) -> Chart:
    """Both axes start at zero, so that a small gain looks small."""
    last_s, most_ms = max(curve[-1][0], 1), curve[0][1]
    step_s = next((s for s in _ROUND_SECONDS if last_s <= s * _MOST_TICKS), last_s / _MOST_TICKS)
    power = 10 ** math.floor(math.log10(most_ms / _MOST_TICKS))
    step_ms = next(n * power for n in (1, 2, 5, 10) if most_ms <= n * power * _MOST_TICKS)
    top_ms = step_ms * math.ceil(most_ms / step_ms)

    def ticks(step: float, end: float, label: Callable[[float], str]) -> list[tuple[float, str]]:
        values = (step * count for count in range(int(end / step + 1e-9) + 1))
        return [(round(100 * value / end, 2), label(value) if value else "0") for value in values]

    first, *rest = [(100 * at / last_s, 100 - 100 * ms / top_ms) for at, ms in curve]
    path = "M{:.2f} {:.2f}".format(*first) + "".join(f"H{x:.2f}V{y:.2f}" for x, y in rest) + "H100"
    down = [(100 - place, label) for place, label in ticks(step_ms, top_ms, format_time)]
    return Chart(path, ticks(step_s, last_s, format_duration), down)
