"""What one run leaves for calibration: sketches of its latents, on the host."""

from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dbcache.adapters.distributed import SyncGroup
from dbcache.config import DBCacheConfig
from dbcache.config.profile import Conditions
from dbcache.forecast.path import Array
from dbcache.forecast.prior import Prior

WIDTH = 8192  # of a sketch. A distance between two is then right to about 0.07 dB
MOST_MIXED = 64  # computed steps. With more, little is left to gain, and the fit grows by their square


class Tape:
    """A call runs with its `config`, and the call's first loop fills it."""

    conditions: Conditions
    prior: Prior

    def __init__(self, config: DBCacheConfig) -> None:
        self.config, self.is_claimed = config, False
        self.plan, self.required = [0], list[int]()  # the first plan, and what any other must compute
        self.x: list[Array] = []  # before each step, and at the end
        self.terms: list[Array] = []  # of the measured shift, at each computed step of the first plan
        self.estimate: Array | None = None
        self._shards, self._signs = SyncGroup(), torch.empty(0)

    @property
    def is_complete(self) -> bool:
        return self.is_claimed and len(self.x) == len(self.conditions.levels) + 1

    def claim(self, conditions: Conditions, prior: Prior, shards: SyncGroup) -> None:
        self.conditions, self.prior, self._shards, self.is_claimed = conditions, prior, shards, True

    def add_terms(self, terms: Sequence[Tensor]) -> None:
        if len(self.terms) < MOST_MIXED:
            self.terms.append(np.stack([self.sketch(term) for term in terms], 1))

    def sketch(self, rows: Tensor) -> Array:
        """Each row folded to `WIDTH` values, with random signs. That keeps sums, and nearly keeps inner products."""
        if len(self._signs) != rows.shape[1]:
            seed = sum(group.rank() for group in self._shards.groups)
            odd = torch.randint(2, rows.shape[1:], generator=torch.Generator().manual_seed(seed), device="cpu")
            self._signs = (2 * odd - 1).to(rows.device, torch.int8)
        folded = functional.pad(rows * self._signs, (0, -rows.shape[1] % WIDTH)).view(len(rows), -1, WIDTH).sum(1)
        return self._shards.all_reduce(folded)[:, : self.conditions.size].cpu().numpy()


recording = ContextVar[Tape | None]("dbcache_tape", default=None)  # during a trial of calibration
