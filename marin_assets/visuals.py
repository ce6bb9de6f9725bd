"""Tables and charts. A step puts them into its summary as JSON, and the UI and reports draw them.

Charts are plain SVG: a plotting library would add most of a second to every cached run.
"""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Visual = dict[str, Any]

_TYPE_KEY = "exhibit"  # Records store this name.
_MAX_POINTS = 200
_COLOURS = ("#4f43dd", "#d9480f", "#0b8a6f", "#c2255c", "#1c7ed6", "#9c6f00", "#7048e8", "#5c940d", "#495057")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 320, 56, 24, 28, 40


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Visual:
    return {_TYPE_KEY: "table", "columns": list(columns), "rows": [list(row) for row in rows]}


def chart(series: Mapping[str, Sequence[Sequence[float]]], *, x: str, y: str) -> Visual:
    return {
        _TYPE_KEY: "chart",
        "x": x,
        "y": y,
        "series": {label: _downsample(points) for label, points in series.items()},
    }


def visual_type(value: object) -> str | None:
    """Either "table" or "chart", or None for any other value of a summary."""
    return value.get(_TYPE_KEY) if isinstance(value, dict) else None


def _downsample(points: Sequence[Sequence[float]]) -> list[list[float]]:
    """Averages over equal windows, which also smooths a long curve."""
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    windows = (points[start : start + size] for start in range(0, len(points), size))
    return [[part[-1][0], round(sum(y for _, y in part) / len(part), 5)] for part in windows]


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that cover a range."""
    low, high = (low - 0.5, high + 0.5) if high - low < 1e-9 else (low, high)
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def chart_svg(visual: Visual) -> str:
    series: dict[str, list[list[float]]] = visual["series"]
    xs, ys = (_ticks(min(values), max(values)) for values in zip(*(p for s in series.values() for p in s), strict=True))
    bottom, right = _HEIGHT - _BOTTOM, _WIDTH - _RIGHT

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return round(_LEFT + across * (right - _LEFT), 1), round(bottom - up * (bottom - _TOP), 1)

    def text(x: float, y: float, content: str, anchor: str, colour: str = "#495057") -> str:
        printable = "".join(filter(str.isprintable, content))
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{html.escape(printable)}</text>'

    parts = [text(_LEFT, 16, visual["y"], "start"), text((_LEFT + right) / 2, _HEIGHT - 6, visual["x"], "middle")]
    for tick in ys:
        y = place(xs[0], tick)[1]
        parts += [f'<path d="M{_LEFT} {y}H{right}" stroke="#e9ecef"/>', text(_LEFT - 8, y + 4, f"{tick:g}", "end")]
    parts += [text(place(tick, ys[0])[0], bottom + 16, f"{tick:g}", "middle") for tick in xs]
    for index, (label, points) in enumerate(series.items()):
        colour, path = _COLOURS[index % len(_COLOURS)], " ".join("{},{}".format(*place(*point)) for point in points)
        dashes = ("none", "6 3", "2 3")[index // len(_COLOURS) % 3]
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-dasharray="{dashes}" stroke-width="1.8"/>'
        )
        parts.append('<circle cx="{}" cy="{}" r="2.5" fill="{}"/>'.format(*place(*points[-1]), colour))
        if len(series) > 1:
            parts.append(text(_LEFT, _HEIGHT + 12 + 16 * index, label, "start", colour))
    height = _HEIGHT + (16 * len(series) + 8 if len(series) > 1 else 0)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        f'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )
