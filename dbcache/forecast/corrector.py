"""Corrector the scheduler: once a step has been skipped, each next sample is our estimate of the uncached one.

This works on what the scheduler is given, after guidance, so the number of branches and their scales don't matter.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters import probing
from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.solver import Array, typical_sampler
from dbcache.config.profile import Profile
from dbcache.forecast.course import DEPTH, Course, Mix, Past, extrapolation
from dbcache.forecast.gauge import Gauge
from dbcache.forecast.pilot import Pilot, assumed_course, assumed_pilot, profiled_pilot
from dbcache.forecast.response import with_fresh_noise
from dbcache.hooks import Args, Kwargs, Method
from dbcache.kernels import combine
from dbcache.stats import Note

_UNKNOWN = Note(
    "unknown_scheduler",
    "no known scheduler steps this loop, so skipped steps are plain reuse, with no payback",
    warns=False,
)
_STOCHASTIC = Note(
    "stochastic_scheduler",
    "the scheduler adds noise, so skipped steps reuse the last prediction, with no payback",
    warns=False,
)
_CLIPPING = Note(
    "clipping_scheduler",
    "the scheduler clips or thresholds, so skipped steps are extrapolated, with no payback",
    warns=False,
)
_UNEXPECTED = Note(
    "unforeseen_loop",
    "the loop uses its scheduler in an unforeseen way, so the remaining skipped steps are plain reuse",
    warns=False,
)
_DISTANT = Note(
    "profile_schedule",
    "the profile is from a schedule far from this one, so the picture may suffer: calibrate on this one",
)


class Corrector:
    def __init__(self, schedule: Schedule, profile: Profile | None, note: Callable[[Note], None]) -> None:
        self.schedule, self._profile, self._note = schedule, profile, note
        measured = probing.measure_sampler(schedule)
        self.sampler = measured or typical_sampler(schedule.steps)
        self.active = measured is not None
        self.switch = switch if (switch := schedule.switch()) not in (0, schedule.steps) else None
        self.computed: list[int] = []
        self.known: list[Tensor] = []  # in fp32: the sample at the latest computed step, then the latest predictions
        self._past: Past = ()
        self._mix: Mix = ()  # that the sample is now
        self._ahead: Array | None = None  # those that it will be, until another step is computed or the course changes
        self._on_path = True
        self._noisy = False
        self._gauge = Gauge(self.sampler)
        self.pilot = self._find_pilot()
        if measured is None:
            note(_UNKNOWN)
        elif profile is not None and profile.is_far_from(measured.level.tolist()):
            note(_DISTANT)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.known)

    def open_step(self, step: int, ranks: SyncGroup) -> None:
        """Without a profile, each new prediction tells how rough this request is. That waits for the device."""
        if self._profile is not None or not self._gauge.is_due(step):
            return
        held = self._gauge.roughness
        # From one expert to the other is no first move, and later ones would show only the noise that is added.
        telling = self.computed[:2] == [0, 1] and self.switch != 1 and not (held and self._noisy)
        self._gauge.read(self.known[1:] if telling and self.active else [], self.computed, self.switch, ranks)
        if held is None:  # the plan stays with this: a lull passes for calm, and a gap planned in one is never mended
            self.pilot = self._find_pilot()
        if self._gauge.roughness != held:
            self._ahead = None

    def expert_changes(self, step: int) -> None:
        if self.switch is None:
            self.switch = step
            self.pilot = self._find_pilot()
            self._ahead = None

    def step(self, step: int, computed: bool | None, method: Method, args: Args, kwargs: Kwargs) -> Any:
        """Handles the scheduler's `step`. `computed` is None if no model was called since the last."""
        self._gauge.has_news |= bool(computed)
        if not self.active or torch.is_grad_enabled():
            return method(*args, **kwargs)
        arguments = probing.step_arguments(self.schedule.scheduler, args, kwargs)
        output, sample = arguments["model_output"], arguments["sample"]
        shape = self.known[0].shape if self.known else sample.shape
        if computed is None or not (computed or self.known) or not output.shape == sample.shape == shape:
            self._note(_UNEXPECTED)
            self.active, self.known = False, []
            return method(*args, **kwargs)
        if computed:
            self.remember(step, sample, output)
        self._on_path &= computed
        self._noisy = self.sampler.stochastic or probing.adds_noise(arguments)
        if self._noisy or self.sampler.path is None:
            self._note(_STOCHASTIC if self._noisy else _CLIPPING)
            if not computed:
                return method(**arguments | {"model_output": self._forecast_output(step, sample, output)})
            return method(*args, **kwargs)
        result = method(*args, **kwargs)  # always, so that the scheduler counts the step
        return probing.with_sample(result, self._next_sample(step, sample, result[0]))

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
        self._past, self._mix, self._ahead = (*self._past, (step, self._mix)), (), None

    def _next_sample(self, step: int, sample: Tensor, schedulers_own: Tensor) -> Tensor:
        """A change to the sample, not a new one, so that what the pipeline did to it in between is kept."""
        if self._ahead is None:
            self._ahead = self._course.mixes(self._past)
        before, self._mix = self._mix or (1.0,), tuple(self._ahead[step - self.computed[-1]].tolist())
        if self._on_path:
            return schedulers_own  # exact, while nothing has been skipped
        change = [new - old for new, old in zip_longest(self._mix, before, fillvalue=0.0)]
        return combine([sample, *self.known], [1.0, *change], torch.empty_like(schedulers_own))

    def close(self) -> None:
        self.known = []

    def _find_pilot(self) -> Pilot:
        if self._profile is not None:
            return profiled_pilot(self.sampler, self.switch, self._profile)
        read = self._gauge.roughness
        return assumed_pilot(self.sampler, self.switch, read.first if read else None)

    @property
    def _course(self) -> Course:
        read = self._gauge.roughness
        return assumed_course(self.sampler, self.switch, read) if read else self.pilot.course

    def _forecast_output(self, step: int, sample: Tensor, like: Tensor) -> Tensor:
        """The output that predicts the clean picture that we expect, from this step's sample."""
        if self._noisy:  # fresh noise makes each change unlike the last, so no slope is taken
            terms = [self.known[0], self.known[-1]]
            of_sample, *weights = with_fresh_noise(self.sampler, self.computed[-1], step)
        else:
            terms = self.known[1:]
            of_sample, weights = 0.0, extrapolation(self._course, self.computed[-len(terms) :], step)
        of_sample -= float(self.sampler.from_sample[step])
        scale = 1 / float(self.sampler.from_output[step])
        return combine([sample, *terms], [scale * weight for weight in (of_sample, *weights)], torch.empty_like(like))
