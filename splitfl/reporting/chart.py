"""The geometry of a line chart. The page's template turns it into SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 480, 240
LEFT, RIGHT, TOP, BOTTOM = 62, 466, 12, 212
_MAX_POINTS = 400

Points = Sequence[tuple[float, float | None]]


class Line(NamedTuple):
    name: str
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    # Each is a place on its axis, and its label.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[float]


def chart(
    title: str, series: Mapping[str, Points], logarithmic: bool = False, marks: Sequence[float] = ()
) -> Chart | None:
    """None if there is nothing to draw. `marks` are steps to point out."""
    scaled = {
        name: _thinned(
            [
                (x, math.log10(y) if logarithmic else y)
                for x, y in points
                if y is not None and (y > 0 or not logarithmic)
            ]
        )
        for name, points in series.items()
    }
    if not (everything := [point for points in scaled.values() for point in points]):
        return None
    steps = _ticks(0, max(5, *(x for x, _ in everything), *marks))
    levels = _ticks(min(y for _, y in everything), max(y for _, y in everything))

    if logarithmic and levels[1] - levels[0] > 0.05:  # To round figures: 300, and not 316.2.
        digits = 0 if levels[1] - levels[0] > 0.25 else 1
        places = [math.log10(float(f"{10 ** (y % 1):.{digits}f}")) + y // 1 for y in levels]
    else:
        places = levels

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / steps[-1], 1)

    def down(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        title,
        [Line(name, [(across(x), down(y)) for x, y in points]) for name, points in scaled.items()],
        [(across(x), f"{x:,.0f}") for x in steps],
        [(down(y), f"{10 ** min(y, 300) if logarithmic else y:.4g}") for y in places],
        sorted({across(x) for x in marks}),
    )


def roc(curves: Mapping[str, Sequence[float]]) -> Chart | None:
    """Each curve has the true positive rates, at false positive rates in even steps from 0 to 1."""
    series = {
        name: [(0.0, 0.0), *((index / (len(rates) - 1 or 1), rate) for index, rate in enumerate(rates))]
        for name, rates in curves.items()
        if rates
    }
    return _square("ROC curve: the true positive rate, by the false positive rate", series, 1.0) if series else None


def calibration(groups: Sequence[tuple[float, float]]) -> Chart | None:
    """Each group of rows has its mean score, and its share of positives."""
    if not groups:
        return None
    top = _ticks(0, max(0.01, *(share for group in groups for share in group)))[-1]
    series = {"each tenth of the rows": groups, "a perfect model": [(0.0, 0.0), (top, top)]}
    return _square("Calibration: the share of positives, by the score", series, top)


def _square(title: str, series: Mapping[str, Sequence[tuple[float, float]]], top: float) -> Chart:
    """Both axes run from 0 to `top`."""

    def place(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x / top, 1), round(BOTTOM - (BOTTOM - TOP) * y / top, 1)

    lines = [Line(name, [place(*point) for point in points]) for name, points in series.items()]
    ticks = [(place(top * part / 5, top * part / 5), f"{top * part / 5:.3g}") for part in range(6)]
    across, down = ([(point[axis], label) for point, label in ticks] for axis in (0, 1))
    return Chart(title, lines, across, down, [])


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Each run of points gives its lowest and its highest, so that no spike is lost."""
    size = max(1, -(-len(points) // _MAX_POINTS))
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [point for run in runs for point in sorted({pick(run, key=lambda point: point[1]) for pick in (min, max)})]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that cover the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = low - max(0.5, abs(low) / 10), high + max(0.5, abs(low) / 10)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    return [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
