"""cache-dit's step masks."""

from collections.abc import Sequence

from dbcache.masks import bins, fit_mask, presets

# cache-dit's presets from 10 to 15 steps.
_SHORT_BINS = {
    "slow": ((4, 2, 2, 2, 1), (1, 1, 1, 1)),
    "medium": ((4, 2, 1, 1, 1), (1, 1, 2, 2)),
    "fast": ((3, 1, 1, 1, 1), (1, 2, 2, 3)),
    "ultra": ((2, 1, 1, 1, 1), (1, 2, 3, 3)),
}


def steps_mask(
    compute_bins: Sequence[int] | None = None,
    cache_bins: Sequence[int] | None = None,
    total_steps: int | None = None,
    mask_policy: str = "medium",
) -> list[int]:
    """cache-dit's masks, also from 10 to 27 steps, where dbcache's presets differ."""
    if compute_bins is not None and cache_bins is not None:
        length = sum(compute_bins) + sum(cache_bins)
        if length < (total_steps or 0):
            raise ValueError(f"compute_bins and cache_bins cover {length} steps, but total_steps is {total_steps}")
        return list(map(int, bins.fit(compute_bins, cache_bins, length)[:total_steps]))
    if mask_policy not in presets.BINS:
        raise ValueError(f"mask_policy is {mask_policy!r}, but must be one of {', '.join(presets.BINS)}")
    if total_steps is None or total_steps < 1:
        raise ValueError(f"total_steps is {total_steps!r}, but a preset needs a whole number from 1")
    if not 10 <= total_steps < presets.STEPS:
        return list(map(int, fit_mask(mask_policy, total_steps)))
    compute, cache = (_SHORT_BINS if total_steps < 16 else presets.BINS)[mask_policy]
    return [*map(int, bins.trim(compute, cache, total_steps)[:-1]), 1]
