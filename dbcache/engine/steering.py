"""Steering the scheduler: once a step has been skipped, each next sample is our estimate of the uncached one.

This works on what the scheduler is given, after guidance, so the number of branches and their scales don't matter.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters import samplers
from dbcache.adapters.schedulers import Schedule
from dbcache.distributed import Ranks, local
from dbcache.forecast.course import DEPTH, extrapolation
from dbcache.forecast.motion import roughness_of
from dbcache.forecast.pilot import Pilot, assumed_pilot, profiled_pilot
from dbcache.forecast.response import with_fresh_noise
from dbcache.forecast.sampler import typical_sampler
from dbcache.hooks import Handling
from dbcache.kernels import combine
from dbcache.profile import Profile

_UNKNOWN = "no known scheduler steps this loop, so skipped steps are plain reuse, with no payback"
_STOCHASTIC = "the scheduler adds noise, so skipped steps reuse the last prediction, with no payback"
_CLIPPING = "the scheduler clips or thresholds, so skipped steps are extrapolated, with no payback"
_UNEXPECTED = "the loop uses its scheduler in an unforeseen way, so the remaining skipped steps are plain reuse"
_DISTANT = "the profile is from a schedule far from this one, so the picture may suffer: calibrate on this one"


class Steering:
    def __init__(self, schedule: Schedule, profile: Profile | None, note: Callable[[str, int], None]) -> None:
        self.schedule, self._profile, self._note = schedule, profile, note
        measured = samplers.measure_sampler(schedule)
        self.sampler = measured or typical_sampler(schedule.steps)
        self.active = measured is not None
        self.switch = switch if (switch := schedule.switch()) not in (0, schedule.steps) else None
        self.computed: list[int] = []
        self.known: list[Tensor] = []  # in fp32: the sample at the latest computed step, then the latest predictions
        self._on_path = True
        self._roughness: float | None = None
        self.pilot = self._find_pilot()
        if measured is None:
            note(_UNKNOWN, logging.INFO)
        elif profile is not None and profile.is_far_from(measured.level.tolist()):
            note(_DISTANT, logging.WARNING)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.known)

    def open_step(self, step: int, ranks: Ranks) -> None:
        """Without a profile, the first two predictions tell how rough this request is. That waits for the device."""
        if step < 2 or self._profile is not None or self._roughness is not None:
            return
        squares, count = map(sum, zip(*ranks.gather(self._first_move()).values(), strict=True))
        level = self.sampler.level
        self._roughness = roughness_of(math.sqrt(squares / count) if count else math.nan, level[0] - level[1])
        self.pilot = self._find_pilot()

    def expert_changes(self, step: int) -> None:
        if self.switch is None:
            self.switch = step
            self.pilot = self._find_pilot()

    def step(
        self, step: int, computed: bool | None, args: list[Any], kwargs: dict[str, Any], proceed: Handling
    ) -> Handling:
        """Handles the scheduler's `step`. `computed` is None if no model was called since the last."""
        if not self.active or torch.is_grad_enabled():
            return (yield from proceed)
        arguments = samplers.step_arguments(self.schedule.scheduler, args, kwargs)
        output, sample = arguments["model_output"], arguments["sample"]
        shape = self.known[0].shape if self.known else sample.shape
        if computed is None or not (computed or self.known) or not output.shape == sample.shape == shape:
            self._note(_UNEXPECTED, logging.INFO)
            self.active, self.known = False, []
            return (yield from proceed)
        if computed:
            self.remember(step, sample, output)
        self._on_path &= computed
        stochastic = self.sampler.stochastic or samplers.adds_noise(arguments)
        if stochastic or self.sampler.path is None:
            self._note(_STOCHASTIC if stochastic else _CLIPPING, logging.INFO)
            if not computed:
                given, key = (args, 0) if args else (kwargs, "model_output")
                given[key] = self._forecast_output(step, sample, output, stochastic)  # type: ignore[index]
            return (yield from proceed)
        result = yield from proceed  # always, so that the scheduler counts the step
        return samplers.with_sample(result, self._next_sample(step, sample, result[0]))

    def remember(self, step: int, sample: Tensor, output: Tensor) -> None:
        def fp32() -> Tensor:
            return torch.empty(
                sample.shape, dtype=torch.promote_types(sample.dtype, torch.float32), device=sample.device
            )

        anchor, *predictions = self.known or [fp32()]
        oldest = predictions.pop(0) if len(predictions) == DEPTH else fp32()
        to_clean = [float(self.sampler.from_sample[step]), float(self.sampler.from_output[step])]
        self.known = [combine([sample], [1.0], anchor), *predictions, combine([sample, output], to_clean, oldest)]
        self.computed.append(step)

    def _next_sample(self, step: int, sample: Tensor, schedulers_own: Tensor) -> Tensor:
        """A change to the sample, not a new one, so that what the pipeline did to it in between is kept."""
        if self._on_path:
            return schedulers_own  # exact, while nothing has been skipped
        change = self.pilot.course.change(tuple(self.computed), step)
        return combine([sample, *self.known], [1.0, *change], torch.empty_like(schedulers_own))

    def close(self) -> None:
        self.known = []

    def _find_pilot(self) -> Pilot:
        if self._profile is not None:
            return profiled_pilot(self.sampler, self.switch, self._profile)
        return assumed_pilot(self.sampler, self.switch, self._roughness)

    def _first_move(self) -> tuple[float, int]:
        """This rank's sum of squares, and their number. From one expert to the other is no move."""
        if not self.active or self.computed != [0, 1] or self.switch == 1 or self.known[0].is_meta:
            return 0.0, 0
        move = local(self.known[2] - self.known[1])
        return float(move.square().sum()), move.numel()

    def _forecast_output(self, step: int, sample: Tensor, like: Tensor, stochastic: bool) -> Tensor:
        """The output that predicts the clean picture that we expect, from this step's sample."""
        if stochastic:  # fresh noise makes each change unlike the last, so no slope is taken
            terms = [self.known[0], self.known[-1]]
            of_sample, *weights = with_fresh_noise(self.sampler, self.computed[-1], step)
        else:
            terms = self.known[1:]
            of_sample, weights = 0.0, extrapolation(self.pilot.course, self.computed[-len(terms) :], step)
        of_sample -= float(self.sampler.from_sample[step])
        scale = 1 / float(self.sampler.from_output[step])
        return combine([sample, *terms], [scale * weight for weight in (of_sample, *weights)], torch.empty_like(like))
