"""Places a chart's marks for the HTML template, in shares of the plot's width and height.

The browser then fits one drawing to a phone, a desktop or paper without scaling its text, which a
matplotlib picture cannot do. It also spares every run the time that matplotlib takes, which
benchmarks/report_size.py measures.
"""

import math
from dataclasses import dataclass

from perfkit.report.charts.model import Chart, Series
from perfkit.report.charts.scales import Scale, scales_of

_GRID = 1000  # The side of the square that the template stretches over the plot.
_LABEL_CLEARANCE = (11, 8)  # In percent of the width and the height.


@dataclass(frozen=True)
class Label:
    text: str
    left: float = 0
    top: float = 0


@dataclass(frozen=True)
class Layout:
    x_ticks: list[Label]
    y_ticks: list[Label]
    paths: list[tuple[str, str, str]]  # Colour, style and SVG path.
    point_labels: list[Label]
    shaded: list[tuple[float, float]]  # Left edge and width.
    limits: list[Label]


def lay_out(chart: Chart) -> Layout:
    across, up = scales_of(chart)
    return Layout(
        x_ticks=[Label(text, left=_left(across, x)) for x, text in across.ticks],
        y_ticks=[Label(text, top=_top(up, y)) for y, text in up.ticks],
        paths=[path for series in chart.series for path in _paths(series, across, up)],
        point_labels=_point_labels(chart, across, up),
        shaded=[
            (_left(across, start), round(_left(across, end) - _left(across, start), 2))
            for start, end in chart.shaded
        ],
        limits=[Label(text, top=_top(up, level)) for level, text in chart.limits],
    )


def _left(scale: Scale, value: float) -> float:
    return round(100 * scale.share(value), 2)


def _top(scale: Scale, value: float) -> float:
    return round(100 - 100 * scale.share(value), 2)


def _paths(series: Series, across: Scale, up: Scale) -> list[tuple[str, str, str]]:
    if series.style == "bars":
        return [(series.colour, "bars", _bars(series, across, up))]
    runs = _unbroken_runs(series, across, up)
    # A stroke of no length shows as its round cap, which stays round when the plot is stretched.
    dots = "".join(f"M{point}h0" for run in runs for point in run)
    line = "".join(f"M{' '.join(run)}h0" for run in runs)
    if series.style == "joined-dots":
        return [(series.colour, "line", line), (series.colour, "dots", dots)]
    return [(series.colour, series.style, dots if series.style in ("dots", "marks") else line)]


def _unbroken_runs(series: Series, across: Scale, up: Scale) -> list[list[str]]:
    runs: list[list[str]] = [[]]
    for x, y in zip(series.x, series.y, strict=True):
        if math.isfinite(x) and math.isfinite(y):
            runs[-1].append(f"{_GRID * across.share(x):.0f},{_GRID * (1 - up.share(y)):.0f}")
        elif runs[-1]:
            runs.append([])
    return [run for run in runs if run]


def _bars(series: Series, across: Scale, up: Scale) -> str:
    return "".join(
        f"M{_GRID * across.share(x - 0.4):.1f},{_GRID}V{_GRID * (1 - up.share(y)):.0f}"
        f"H{_GRID * across.share(x + 0.4):.1f}V{_GRID}z"
        for x, y in zip(series.x, series.y, strict=True)
    )


def _point_labels(chart: Chart, across: Scale, up: Scale) -> list[Label]:
    """Those that do not cover an earlier one."""
    placed: list[Label] = []
    wide, tall = _LABEL_CLEARANCE
    for series in chart.series:
        for text, x, y in zip(series.point_labels, series.x, series.y, strict=False):
            if not (math.isfinite(x) and math.isfinite(y)):
                continue
            new = Label(text, _left(across, x), _top(up, y))
            if all(
                abs(new.left - old.left) > wide or abs(new.top - old.top) > tall for old in placed
            ):
                placed.append(new)
    return placed
