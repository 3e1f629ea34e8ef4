"""dbcache's decisions, as cache-dit's `summary` gives them."""

from dataclasses import dataclass, field
from itertools import groupby

from dbcache.stats import Decision


@dataclass
class CacheStats:
    """Of one list of blocks in the latest request. Steps count from its first, and `cfg_` is a step's second call."""

    cached_steps: list[int] = field(default_factory=list)
    residual_diffs: dict[str, float] = field(default_factory=dict)
    cfg_cached_steps: list[int] = field(default_factory=list)
    cfg_residual_diffs: dict[str, float] = field(default_factory=dict)
    accumulated_cached_steps: int = 0
    cfg_accumulated_cached_steps: int = 0
    accumulated_executed_steps: int = 0
    accumulated_transformer_executed_steps: int = 0


def stats_of(decisions: list[Decision]) -> CacheStats:
    stats = CacheStats(accumulated_transformer_executed_steps=len(decisions))
    branches = (stats.cached_steps, stats.residual_diffs), (stats.cfg_cached_steps, stats.cfg_residual_diffs)
    for step, (_, calls) in enumerate(groupby(decisions, key=lambda decision: decision.step)):
        stats.accumulated_executed_steps += 1
        for call, (cached, differences) in zip(calls, branches, strict=False):
            if call.skipped:
                cached.append(step)
            if call.difference is not None:
                differences[str(step)] = call.difference
    stats.accumulated_cached_steps = len(stats.cached_steps)
    stats.cfg_accumulated_cached_steps = len(stats.cfg_cached_steps)
    return stats
