"""Quality against speedup for every method, as SVG."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

from dbcache.bench.floor import SIGNS
from dbcache.bench.frontier import Axis, Point, envelope, points
from dbcache.bench.results import DBCACHE, UNCACHED, Row


class Panel(NamedTuple):
    """`metric` is a field of `Quality`."""

    title: str
    rows: Sequence[Row]
    metric: str
    axis: Axis = "counted"
    floor: float | None = None


def svg(panels: Sequence[Panel]) -> str:
    """A grid of panels under one legend. A line joins each series' best settings, and its others are hollow."""
    columns = 1 if len(panels) % 2 else 2
    figure = Figure(figsize=(5.2 * columns, 0.6 + 3.3 * len(panels) / columns), layout="constrained")
    rows = [row for panel in panels for row in panel.rows if row.method != UNCACHED]
    series = dict.fromkeys(_series(point.row) for point in points(rows))
    colours = {name: f"C{index}" for index, name in enumerate(series)}
    legend: dict[str, Any] = {}
    for axes, panel in zip(figure.subplots(len(panels) // columns, columns, squeeze=False).flat, panels, strict=True):
        _draw(axes, panel, colours)
        legend |= {line.get_label(): line for line in axes.lines if not line.get_label().startswith("_")}
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=2 * columns, frameon=False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "dbcache"}):  # with no date, the same results give the same file
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def _draw(axes: Axes, panel: Panel, colours: dict[str, str]) -> None:
    for name, colour in colours.items():
        if found := points((row for row in panel.rows if _series(row) == name), panel.metric, panel.axis):
            best = envelope(found, SIGNS[panel.metric.removeprefix("worst_")])
            style: dict[str, Any] = {"color": colour, "marker": "s" if name.startswith(DBCACHE) else "o"}
            axes.plot(*_coordinates(found), linestyle="", fillstyle="none", **style)
            axes.plot(*_coordinates(best), label=name, **style)
    if panel.floor is not None:
        axes.axhline(panel.floor, color="black", linestyle="--", linewidth=1, label="floor")
    axes.set(title=panel.title, xlabel=f"{panel.axis} speedup", xscale="log")
    axes.xaxis.set(major_locator=MaxNLocator(6), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.grid(color="0.92")


def _coordinates(line: list[Point]) -> tuple[list[float], list[float]]:
    return [point.speedup for point in line], [point.value for point in line]


def _series(row: Row) -> str:
    if row.method != DBCACHE:
        return row.method
    kind = "with a profile" if "profile=" in row.name else "speedup=" if "speedup=" in row.name else "threshold"
    return f"{DBCACHE} {kind}"
