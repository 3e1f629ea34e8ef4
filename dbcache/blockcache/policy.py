"""The threshold rule, as pure functions. The first rule that applies decides."""

import math
from collections.abc import Sequence

from dbcache.config import DBCacheConfig
from dbcache.stats import Reason, Verdict


def warmup_steps(config: DBCacheConfig, first_step: int, mask: Sequence[bool]) -> range:
    """The steps of the request that warm up an expert. Only the first expert's end at the mask's first 0."""
    length = config.warmup
    if first_step == 0 and False in mask:
        length = min(length, mask.index(False))
    return range(first_step, first_step + length, config.warmup_interval)


def decide_by_schedule(
    config: DBCacheConfig, *, warming_up: bool, masked: bool | None, skipped: int, in_a_row: int
) -> Verdict | None:
    """Decide without looking at a tensor, or return None if the probe must. `masked` is the mask's entry."""
    if warming_up:
        return Verdict(False, Reason.WARMUP)
    if masked:
        return Verdict(False, Reason.MASK)
    if masked is not None and config.mask_policy == "static":
        return Verdict(True, Reason.MASK)
    if config.max_cached is not None and skipped >= config.max_cached:
        return Verdict(False, Reason.MAX_CACHED)
    if config.max_consecutive is not None and in_a_row >= config.max_consecutive:
        return Verdict(False, Reason.MAX_CONSECUTIVE)
    if config.fn == 0:
        return Verdict(True, Reason.SIMILAR) if config.threshold >= 1 else Verdict(False, Reason.CHANGED)
    return None


def decide_by_probe(threshold: float, change: float, previous: float) -> Verdict:
    """Decide from sum |residual now - residual then| and sum |residual then|."""
    difference = change / previous if 0 < previous < math.inf else math.nan
    if not math.isfinite(difference):
        return Verdict(False, Reason.NOT_FINITE)
    if threshold >= 1 or difference < threshold:
        return Verdict(True, Reason.SIMILAR, difference)
    return Verdict(False, Reason.CHANGED, difference)
