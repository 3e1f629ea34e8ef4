"""Telling a loop's steps by the timesteps that its model is given."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.schedulers import THOUSAND, position_in, time_unit
from dbcache.adapters.tensors import version_of


class Timestep(NamedTuple):
    """Where tokens have timesteps of their own, the noisiest is the highest or the lowest."""

    highest: float
    lowest: float
    rounding: float

    def level(self, unit: float) -> float:
        """As a sigma. A negative `unit` is for a time that rises, as 1 - sigma does."""
        return self.highest / unit if unit > 0 else 1 + self.lowest / unit


class TimestepReader:
    """Reading a timestep waits for the device, so that is done once for each, and only when it is asked for."""

    def __init__(self) -> None:
        self._tensor: Tensor | None = None
        self._version: int | None = None
        self._value: Timestep | None = None
        self._known: tuple[Tensor, Sequence[float]] | None = None

    def know(self, tensor: object, values: Sequence[float]) -> None:
        """A view of this schedule need not be read."""
        self._known = (tensor, values) if isinstance(tensor, Tensor) else None

    def read(self, tensor: Tensor) -> Timestep:
        version = version_of(tensor)
        if self._value is None or tensor is not self._tensor or version is None or version != self._version:
            position = None if self._known is None else position_in(self._known[0], tensor)
            if self._known is not None and position is not None:
                values = [self._known[1][position]]
            else:
                values = (tensor.flatten() if tensor.numel() <= 64 else torch.stack(tensor.aminmax())).tolist()
            is_whole = not tensor.is_floating_point() or (max(values) > 1 and max(values) % 1 == 0)
            rounding = torch.finfo(tensor.dtype).eps * abs(max(values)) if tensor.is_floating_point() else 0
            self._value = Timestep(max(values), min(values), max(rounding, 1) if is_whole else rounding)
            self._tensor = tensor
            self._version = version
        return self._value


class Position(NamedTuple):
    step: int
    part: float = 0  # of the way to the next step. Above 0 for a further stage of the same step


def units_that_fit(timestep: Timestep, level: float) -> list[float]:
    """Those in which a timestep means this level."""

    def fits(unit: float) -> bool:
        time = level if unit > 0 else 1 - level
        return abs(timestep.level(unit) - level) <= 0.01 * time + timestep.rounding / abs(unit) + 1e-5

    return list(filter(fits, (1, THOUSAND, -1, -THOUSAND)))


def start_of(timestep: Timestep, levels: Sequence[float], *, rises: bool = False) -> int:
    """The step at which a loop begins with this timestep. Image-to-image begins midway."""
    if units_that_fit(timestep, levels[0]):
        return 0
    unit = time_unit(timestep.highest) * (-1 if rises else 1)
    nearest = min(range(len(levels) - 1), key=lambda step: abs(levels[step] - timestep.level(unit)))
    return nearest if unit in units_that_fit(timestep, levels[nearest]) else 0


def rises_from_midway(first: Timestep, second: Timestep, levels: Sequence[float]) -> bool:
    """Whether a loop's first two timesteps are neighbours in a later part of the schedule, as 1 - sigma."""
    start = start_of(first, levels, rises=True)
    return start > 0 and start_of(second, levels, rises=True) == start + 1


def leaves_course(seen: Sequence[Timestep], timestep: Timestep, steps: int) -> bool:
    """Whether a timestep cannot follow the distinct ones that a loop of so many steps has had so far."""
    mean_step = time_unit(max(seen[-1].highest, timestep.highest)) / steps
    change = timestep.highest - seen[-1].highest
    if len(seen) < 2:
        return abs(change) > 3 * mean_step
    before = seen[-1].highest - seen[-2].highest
    return change * before < 0 or abs(change) > 4 * abs(before) + 2 * mean_step


class StepTracker:
    """A new timestep opens the next step, unless it lies before that step's level, as a midpoint does."""

    def __init__(self, levels: Sequence[float], first: Timestep, *, rises: bool = False) -> None:
        """`levels` fall from about 1. There is one for each step, and one for the end."""
        self._levels = levels
        self.first = first
        self.skips = 0  # how often the loop has passed over a level
        self._last = first
        self._units = [unit for unit in units_that_fit(first, levels[0]) if unit < 0 or not rises]

    def starts_again(self, timestep: Timestep) -> bool:
        """Whether a call has gone back up the levels."""
        if len(self._units) != 1:
            return timestep == self.first != self._last
        return timestep.level(self._units[0]) > self._last.level(self._units[0])

    def advance(self, timestep: Timestep, step: int, repeats: Callable[[], bool]) -> Position | None:
        """The position of a call after one in `step`. None if it is another branch at the same place.

        Rounding can make two steps' timesteps equal. Then a step begins with a call that `repeats` the first one.
        """
        last = self._last
        self._last = timestep
        here, after = self._levels[step : step + 2]
        if timestep != last:
            self._units = sorted(self._units, key=lambda unit: abs(timestep.level(unit) - after))[:1]
        if not self._units:
            return None if timestep == last else Position(step + 1)
        unit = max(self._units, key=abs) if timestep.rounding >= 1 else self._units[0]
        level = timestep.level(unit)
        rounding = timestep.rounding / abs(unit) if timestep.highest > 1 or unit in (1, -1) else 0
        rounding = min(rounding, 0.01)
        if timestep == last:
            return Position(step + 1) if abs(level - after) <= rounding and repeats() else None
        if last.level(unit) > level > after + (here - after) / 8 + rounding:
            return Position(step, max((here - level) / (here - after or 1), 1e-6))
        later = step + 1
        while self._lies_beyond(later, level, rounding):  # a step with no call
            later += 1
        if later > step + 1:
            self.skips += 1
        return Position(later)

    def _lies_beyond(self, step: int, level: float, rounding: float) -> bool:
        levels = self._levels
        return step + 2 < len(levels) and level <= levels[step + 1] + 1e-6 < levels[step] - rounding
