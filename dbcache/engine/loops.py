"""What is known of a request's loop: from its scheduler, from its sigmas, or from its timesteps as they come."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dbcache.adapters import solver
from dbcache.adapters.schedulers import HIGHEST_SIGMA, Schedule, first_step_below, time_unit
from dbcache.adapters.timesteps import Timestep, TimestepReader
from dbcache.config.profile import MAX_STEPS
from dbcache.forecast.path import Path, extrapolate_sigmas
from dbcache.hooks import Args, Kwargs
from dbcache.stats import Note
from dbcache.stepcache.loop import Loop

_GIVE_SIGMAS = "Put the loop in `with cache.request(sigmas=...)`, or pass its scheduler as scheduler="
_NO_TIMESTEP = f"the model has no argument named timestep, t or sigma to read the schedule from. {_GIVE_SIGMAS}"
_ODD_TIMESTEPS = f"the timesteps are not a flow model's, which go one way between 0 and 1 or 1000. {_GIVE_SIGMAS}"
_LEAST_ROUNDING = 3e-4  # a shifted schedule may start a little below 1


class LoopReader:
    """`loop` is always the best that is known so far."""

    def __init__(
        self, schedule: Schedule, loop: Loop | None, timesteps: TimestepReader, note: Callable[[Note], None]
    ) -> None:
        """A host that knows all about its `loop` gives that."""
        if schedule.steps > MAX_STEPS:
            raise ValueError(
                f"the request has {schedule.steps:,} steps, but speedup, computed_steps, plan and payback take at most "
                f"{MAX_STEPS:,}. Run fewer steps, or use the threshold rule: threshold=0.24"
            )
        self._schedule = schedule
        self._timesteps = timesteps
        self._note = note
        self._seen: dict[int, Timestep] | None = None  # by step, where nothing else tells the sigmas
        self._switch = schedule.switch()
        self._has_switched = False
        self._awaits_scheduler = schedule.scheduler is not None  # which a loop may read, but never step
        self._is_given = loop is not None
        self._first_calls = 0
        self._first_rows = 0  # their batch sizes, added up
        self.loop = loop or Loop(
            paths=(Path.shifted(schedule.steps),),
            order=schedule.order,
            expects_switch=schedule.boundary is None and self._switch is None,
            guided=schedule.guided,
            guidance=schedule.guidance,
        ).with_switch(self._switch)
        if schedule.sigmas:
            self._set_paths([Path.euler(each) for each in schedule.sigmas])
        elif schedule.scheduler is not None:
            self._measure({})
        elif loop is None:
            self._seen = {}

    def on_model_call(self, step: int, opens_step: bool, timestep: Tensor | None, rows: int) -> None:
        if step == 0:
            self._first_calls += 1
            self._first_rows += rows
            if self._first_calls == 2 and not self._is_given:
                self.loop = replace(self.loop, guided=True)
        elif self._awaits_scheduler:  # so the loop takes steps of its own
            self._awaits_scheduler = False
            self.loop = replace(self.loop, is_known=False)
            self._set_paths([replace(Path.euler(path.sigma), prediction=path.prediction) for path in self.loop.paths])
        if opens_step and self._seen is not None and self.loop.problem is None:
            self._read_timestep(self._seen, step, timestep)

    def on_scheduler_step(self, args: Args, kwargs: Kwargs) -> None:
        """The first step's arguments tell the rest. They are only read."""
        if not self._awaits_scheduler:
            return
        self._awaits_scheduler = False
        arguments = solver.step_arguments(self._schedule.scheduler, args, kwargs)
        if options := solver.step_options(arguments):
            self._measure(options)
        if torch.is_tensor(sample := arguments.get("sample")) and sample.ndim:
            # Some loops step one sample's tokens, and add the batch's axis for the model alone.
            only_tokens = sample.ndim == 2 and 0 < self._first_rows < len(sample)
            in_one_batch = self._first_rows in (2 * len(sample), 3 * len(sample))
            size = sample.numel() if only_tokens else sample.shape[1:].numel()
            self.loop = replace(self.loop, size=size, guided=self.loop.guided or in_one_batch)

    def expert_changes(self, step: int) -> None:
        if self.loop.path.switch is None or (self._seen is not None and not self._has_switched):
            self._switch = step
            self.loop = self.loop.with_switch(step)
        self._has_switched = True

    def cannot_follow(self, problem: str) -> None:
        if self.loop.problem is None:
            self.loop = replace(self.loop, problem=problem)

    def _set_paths(self, paths: list[Path]) -> None:
        self.loop = replace(self.loop, paths=tuple(paths)).with_switch(self._switch)

    def _measure(self, options: dict[str, Any]) -> None:
        schedule = self._schedule
        name = type(schedule.scheduler).__name__
        path, failure = solver.measure_solver(schedule, options)
        self.loop = replace(self.loop, name=name, is_known=failure is None)
        if path is None:
            self._seen = {}
        else:
            others = [solver.measure_solver(each).path for each in schedule.of_other_outputs() if failure is None]
            self._set_paths([path, *filter(None, others)])
        if failure is not None:
            self._note(Note("unknown_scheduler", f"{name} is taken for Euler's method, since {failure}"))

    def _read_timestep(self, seen: dict[int, Timestep], step: int, timestep: Tensor | None) -> None:
        """Guess the whole schedule anew whenever a timestep is not the expected one."""
        if timestep is None or timestep.is_meta:
            self.cannot_follow(_NO_TIMESTEP)
            return
        seen[step] = self._timesteps.read(timestep)
        if len(seen) < 2:
            return
        start, first = next(iter(seen.items()))  # image-to-image may mark a later step first
        unit = time_unit(max(first.highest, seen[step].highest))
        unit *= -1 if seen[step].lowest > first.lowest else 1
        levels = np.interp(range(start, step + 1), list(seen), [each.level(unit) for each in seen.values()])
        if levels.min() < 0 or levels.max() > HIGHEST_SIGMA or (np.diff(levels) > 0).any():
            self.cannot_follow(_ODD_TIMESTEPS)
            return
        rounding = max(max(each.rounding for each in list(seen.values())[1:]) / abs(unit), _LEAST_ROUNDING)
        tolerance = rounding + 0.05 * (levels[-2] - levels[-1])
        if len(seen) == 2 or abs(self.loop.path.sigma[step] - levels[-1]) > tolerance:
            sigmas = np.pad(
                extrapolate_sigmas(levels.tolist(), self._schedule.steps - start, rounding), (start, 0), "edge"
            )
            self._set_paths([Path.euler(sigmas)])
            if self._switch is None and self._schedule.boundary is not None:
                self.loop = self.loop.with_switch(first_step_below(self._schedule.boundary, sigmas[:-1].tolist()))
