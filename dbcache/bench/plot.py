"""Quality against speedup for every method, as SVG."""

import math
from html import escape

from dbcache.bench.frontier import Axis, Metric, Point, envelope, points
from dbcache.bench.results import DBCACHE, GATE_PSNR, GATE_SSIM, Results, Row
from dbcache.bench.tables import title

WIDTH, HEIGHT = 520, 360
LEFT, RIGHT, TOP, BOTTOM = 58, 506, 30, 312
COLOURS = {
    "dbcache speedup=": "#000000",
    "dbcache with profile": "#7B2CBF",
    "dbcache threshold": "#E69F00",
    "fewer steps": "#999999",
    "cache-dit": "#D55E00",
    "FirstBlockCache": "#CC79A7",
    "TaylorSeer": "#0072B2",
    "SeaCache": "#009E73",
}


def figure(panels: list[str], rows: list[Row]) -> str:
    """Panels in a grid, under a legend of the series that these rows make."""
    across, methods = 2, [name for name in COLOURS if name in map(_series, rows)]
    width, height = WIDTH * across, 30 + HEIGHT * math.ceil(len(panels) / across)
    parts, x = [f'<rect width="{width}" height="{height}" fill="white"/>'], float(LEFT)
    for method in methods:
        parts += [_dot(x, 15, method, True), _text(x + 9, 19, method, "start")]
        x += 28 + 7.1 * len(method)
    for index, each in enumerate(panels):
        shift = f"{index % across * WIDTH} {30 + index // across * HEIGHT}"
        parts.append(f'<g transform="translate({shift})">{each}</g>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" font-size="13" '
        f'font-family="sans-serif" aria-label="Quality against speedup">{"".join(parts)}</svg>'
    )


def panel(results: Results, metric: Metric, axis: Axis, heading: str, fastest: float = math.inf) -> str:
    """A line joins each method's best settings, and its other settings are hollow."""
    series = {
        name: [p for p in points(results.rows, metric, axis) if _series(p.row) == name and p.speedup <= fastest]
        for name in reversed(COLOURS)
    }
    shown = [point for line in series.values() for point in line]
    gate = GATE_PSNR if metric == "psnr" else GATE_SSIM

    def level(value: float) -> float:
        """SSIM crowds near 1, so it is drawn by its distance from there, on a logarithmic scale."""
        return value if metric == "psnr" else -10 * math.log10(max(1 - value, 1e-6))

    levels = [level(gate), *(level(point.value) for point in shown)]
    low, high = min(levels) - 2, max(levels) + 2
    speedups = [1, 2, *(point.speedup for point in shown)]
    slow, fast = math.log(min(speedups)), math.log(max(speedups) * 1.06)

    def x(speedup: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log(speedup) - slow) / (fast - slow), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (level(value) - low) / (high - low), 1)

    parts = [_text(LEFT, 20, heading, "start", 'font-weight="bold"')]
    for speedup in (1, 1.5, 2, 3, 4, 5, 7, 10, 15, 20):
        if x(speedup) <= RIGHT:
            parts += [
                _line(x(speedup), TOP, x(speedup), BOTTOM),
                _text(x(speedup), BOTTOM + 17, f"{speedup}x"),
            ]
    ticks = range(0, 101, 5 if high - low < 45 else 10) if metric == "psnr" else (0, 0.5, 0.9, 0.99, 0.999, 0.9999)
    for tick in ticks:
        if TOP <= y(tick) <= BOTTOM:
            parts += [_line(LEFT, y(tick), RIGHT, y(tick)), _text(LEFT - 5, y(tick) + 4, f"{tick:g}", "end")]
    parts += [
        _text((LEFT + RIGHT) / 2, HEIGHT - 12, AXES[axis]),
        _line(LEFT, y(gate), RIGHT, y(gate), 'stroke="#b00020" stroke-dasharray="5 4"'),
        _text(LEFT + 4, y(gate) - 5, f"gate: {metric.upper()} {gate:g}", "start", 'fill="#b00020"'),
    ]
    for method, line in series.items():
        best = envelope(line)
        path = " ".join(f"{x(point.speedup)},{y(point.value)}" for point in best)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{COLOURS[method]}" stroke-width="1.6"/>')
        parts += [_dot(x(p.speedup), y(p.value), method, p in best, _tip(p)) for p in line]
    return "".join(parts)


AXES = {
    "counted": "times less block work, counted",
    "wall-clock": "speedup of the denoising loop, wall-clock",
}


def _series(row: Row) -> str:
    """dbcache's three ways have a line each, or the best would hide the others."""
    if row.method != DBCACHE:
        return row.method
    if "DBCACHE_PROFILE" in row.environment:
        return "dbcache with profile"
    return "dbcache speedup=" if "DBCACHE_SPEEDUP" in row.environment else "dbcache threshold"


def _tip(point: Point) -> str:
    return f"{title(point.row)}: {point.speedup:.2f}x, {point.value:.4g}"


def _dot(x: float, y: float, method: str, filled: bool, tip: str = "") -> str:
    colour, radius = COLOURS[method], 4.5 if method.startswith(DBCACHE) else 3.2
    paint = f'stroke="{colour}" fill="{colour if filled else "white"}"'
    return f'<circle cx="{x}" cy="{y}" r="{radius}" {paint}><title>{escape(tip or method)}</title></circle>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str = 'stroke="#e4e4e4"') -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" {style}/>'


def _text(x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(words)}</text>'
