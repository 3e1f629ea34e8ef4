"""What one run leaves for calibration: sketches of its latents, on the host."""

from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np
from torch import Tensor

from dbcache.config import DBCacheConfig
from dbcache.config.profile import Conditions
from dbcache.forecast.path import Array
from dbcache.forecast.prior import Prior

MOST_MIXED = 64  # computed steps. With more, little is left to gain, and the fit grows by their square


class Recording:
    """A call runs with its `config`, and the call's first loop fills it."""

    conditions: Conditions
    prior: Prior

    def __init__(self, config: DBCacheConfig) -> None:
        self.config = config
        self._is_claimed = False
        self.plan = [0]  # the first that was made
        self.required: list[int] = []  # the steps that any other plan must compute
        self.keeps_to_plan = True
        self.x: list[Array] = []  # before each step, and at the end
        self.terms: list[Array] = []  # of the measured shift, at each computed step of the first plan

    @property
    def is_complete(self) -> bool:
        return hasattr(self, "conditions") and len(self.x) == len(self.conditions.levels) + 1

    def claim(self) -> bool:
        """Whether it is still free for a loop."""
        was_free = not self._is_claimed
        self._is_claimed = True
        return was_free

    def add_latent(self, x: Tensor) -> None:
        self.x.append(x.cpu().numpy())

    def add_terms(self, terms: Sequence[Tensor]) -> None:
        if self.keeps_to_plan and len(self.terms) < MOST_MIXED:
            self.terms.append(np.stack([term.cpu().numpy() for term in terms], 1))


current_recording = ContextVar[Recording | None]("dbcache_recording", default=None)  # during a trial of calibration
