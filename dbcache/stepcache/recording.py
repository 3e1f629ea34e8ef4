"""What one run leaves for calibration: sketches of its latents, on the host."""

import time
from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np
from torch import Tensor

from dbcache.config import DBCacheConfig
from dbcache.config.conditions import Conditions
from dbcache.forecast.path import Array, Path

MOST_MIXED = 64  # computed steps. With more, little is left to gain, and the fit grows by their square


class Recording:
    """A trial runs with its `config`, and the trial's first loop fills it."""

    def __init__(self, config: DBCacheConfig, *, is_last: bool = False) -> None:
        self.config = config
        self.is_last = is_last  # whether this is the uncached run, which answers the request
        self._is_claimed = False
        self.conditions: Conditions | None = None  # known after the first step, as is the path
        self.path: Path | None = None
        self.plan = [0]  # the first that was made
        self.required: list[int] = []  # the steps that any other plan must compute
        self.keeps_to_plan = True
        self.x: list[Array] = []  # before each step, and at the end
        self.times: list[float] = []  # at which each of those reached the host, which is after its step
        self.terms: list[Array] = []  # of the measured shift, at each computed step of the first plan

    @property
    def is_complete(self) -> bool:
        return self.conditions is not None and len(self.x) == len(self.conditions.levels) + 1

    def claim(self) -> bool:
        """Whether it is still free for a loop."""
        was_free = not self._is_claimed
        self._is_claimed = True
        return was_free

    def add_latent(self, x: Tensor) -> None:
        self.x.append(x.cpu().numpy())
        self.times.append(time.perf_counter())

    def add_terms(self, terms: Sequence[Tensor]) -> None:
        if self.keeps_to_plan and len(self.terms) < MOST_MIXED:
            self.terms.append(np.stack([term.cpu().numpy() for term in terms], 1))


current_recording = ContextVar[Recording | None]("dbcache_recording", default=None)  # during a trial of calibration
