"""The best that each method can do at a given speedup."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from dbcache.bench.results import Results, Row

Axis = Literal["counted", "wall-clock"]


class Point(NamedTuple):
    speedup: float
    value: float
    row: Row


def points(rows: Iterable[Row], metric: str = "psnr", axis: Axis = "counted") -> list[Point]:
    """The rows that skipped something, and have a speedup on this axis."""
    found = []
    for row in rows:
        if row.status == "ok" and (quality := row.quality) and getattr(quality, metric) is not None:
            if axis == "counted":
                found.append(Point(quality.counted_speedup, getattr(quality, metric), row))
            elif speed := row.speed:
                found.append(Point(speed.loop_speedup.median, getattr(quality, metric), row))
    return found


def envelope(candidates: Iterable[Point], sign: int = 1) -> list[Point]:
    """The Pareto front of speed and quality, slowest first. `sign` is -1 where a lower value is better."""
    kept: list[Point] = []
    for point in sorted(candidates, key=lambda point: (-point.speedup, -sign * point.value)):
        if not kept or sign * point.value > sign * kept[-1].value:
            kept.append(point)
    return kept[::-1]


def value_at(line: list[Point], speedup: float) -> float | None:
    """An envelope, interpolated over the logarithm of the speedup. None beyond its fastest point."""
    if not line or speedup > line[-1].speedup * (1 + 1e-9):
        return None
    xs = [math.log(point.speedup) for point in line]
    ys = [point.value for point in line]
    return float(np.interp(math.log(speedup), xs, ys))


def peers_at(
    results: Results, speedup: float, metric: str = "psnr", *, default_warmup: bool = False
) -> dict[str, float]:
    """Each peer's best at a counted speedup, if it gets there. `default_warmup` leaves out shorter ones."""
    values = {}
    for method in results.peers:
        rows = [row for row in results.of(method) if row.default_warmup or not default_warmup]
        if (value := value_at(envelope(points(rows, metric)), speedup)) is not None:
            values[method] = value
    return values


def best_peer(
    results: Results, speedup: float, metric: str = "psnr", *, default_warmup: bool = False
) -> tuple[str, float] | None:
    """The best peer at a counted speedup, and its score."""
    values = peers_at(results, speedup, metric, default_warmup=default_warmup)
    return max(values.items(), key=lambda item: item[1], default=None)


def lead_over_peers(results: Results, row: Row) -> float | None:
    """In dB, at the row's counted speedup. None unless the best peer was tried on both sides of that."""
    for speedup, psnr, _ in points([row]):
        peer = best_peer(results, speedup)
        if peer and any(point.speedup <= speedup for point in points(results.of(peer[0]))):
            return psnr - peer[1]
    return None
