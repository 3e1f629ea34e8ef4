"""Whether a call lies on a bare model's loop, which may have been abandoned with no sign."""

import weakref
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.distributed import local
from dbcache.adapters.schedulers import TIME_UNITS, Schedule, position_of

_FIRST_VALUES = 64


class KnownLatent:
    """Knows a latent again, also when it is scaled, cast, or has a batch or channels joined on at its end."""

    def __init__(self, latent: Tensor) -> None:
        self._latent = weakref.ref(latent)
        self.start = _start(latent)

    def is_of(self, latent: Tensor) -> bool:
        return latent is self._latent()

    def fits(self, latent: Tensor) -> bool:
        if self.is_of(latent) or latent.is_meta:
            return True
        start = _start(latent).to(self.start)
        return bool(torch.cosine_similarity(start[: len(self.start)], self.start[: len(start)], 0) > 0.9999)


class SchedulerCheck:
    """A loop's calls match its scheduler in the timestep, the latent or both. One that stops matching is foreign.

    A view of the scheduler's timestep, and the very sample that it returned, are known with no wait for the device.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._always_matched: dict[int, set[str]] = {}  # by a call's place in its step: in every step so far
        self._matched: dict[int, set[str]] = {}  # in this step
        self._latents: dict[int, KnownLatent] = {}  # the first step's
        self._sample: KnownLatent | None = None  # the scheduler's last result

    def is_foreign(self, step: int, place: int, latent: Tensor | None, timestep: Tensor | None) -> bool:
        due = self._always_matched.get(place, {"time", "latent"})
        matched = set()
        if "time" in due and timestep is not None and self._is_on_time(step, timestep):
            matched.add("time")
        if latent is not None and self._sample is None:
            self._latents[place] = KnownLatent(latent)
        elif latent is not None and self._sample is not None and "latent" in due and self._sample.fits(latent):
            matched.add("latent")
        self._matched[place] = matched
        return self._always_matched.setdefault(place, matched) != matched

    def stepped(self, sample: Any, result: Any) -> None:
        for place, latent in self._latents.items():
            if isinstance(sample, Tensor) and latent.fits(sample):
                self._matched[place].add("latent")
        self._always_matched = self._always_matched | self._matched
        self._matched = {}
        self._latents = {}
        result = result[0] if isinstance(result, tuple) else getattr(result, "prev_sample", result)
        self._sample = KnownLatent(result) if isinstance(result, Tensor) else None

    def _is_on_time(self, step: int, timestep: Tensor) -> bool:
        scheduler = self._schedule.scheduler
        position = self._schedule.begin + step
        if (viewed := position_of(scheduler, timestep)) is not None or timestep.is_meta:
            return viewed == position
        given = float(timestep.max())
        due = float(scheduler.timesteps[position])
        return any(abs(given * unit - due) <= 0.01 * abs(due) for unit in TIME_UNITS)  # bf16 rounds by 0.4%


class LatentCheck:
    """With no scheduler, a loop's latent is like that of the step before. A call that breaks with that is foreign."""

    def __init__(self) -> None:
        self._starts: dict[int, Tensor] = {}  # by a call's place in its step
        self._was_like: dict[int, bool] = {}  # a loop that draws all its noise anew never is

    def is_foreign(self, step: int, place: int, latent: Tensor | None, timestep: Tensor | None) -> bool:
        if latent is None or latent.is_meta:
            return False
        start = _start(latent)
        before = self._starts.get(place)
        self._starts[place] = start
        if before is None or before.shape != start.shape:
            return False
        was_like = self._was_like.get(place, True)
        self._was_like[place] = bool(torch.cosine_similarity(start, before.to(start), 0) > 0.5)
        return was_like and not self._was_like[place]


def _start(latent: Tensor) -> Tensor:
    return local(latent).detach().flatten()[:_FIRST_VALUES].to(torch.float32, copy=True)
