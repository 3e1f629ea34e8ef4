"""The four named masks. They equal cache-dit's at 4, 6, 8, 9, and 28 steps or more."""

from math import ceil

from dbcache.masks import bins

STEPS = 28
BINS = {
    "slow": ((8, 3, 3, 2, 1, 1), (1, 2, 2, 2, 3)),
    "medium": ((6, 2, 2, 2, 2, 1), (1, 3, 3, 3, 3)),
    "fast": ((6, 1, 1, 1, 1, 1), (1, 3, 4, 5, 4)),
    "ultra": ((4, 1, 1, 1, 1), (2, 5, 6, 7)),
}
FEW_STEPS = {
    4: dict.fromkeys(BINS, "1101"),
    6: dict.fromkeys(BINS, "111001"),
    8: {"slow": "11111011", "medium": "11110101", "fast": "11101001", "ultra": "11001001"},
    9: {"slow": "111110111", "medium": "111110101", "fast": "111101001", "ultra": "111001001"},
}


def fit(name: str, steps: int) -> list[bool]:
    if steps in FEW_STEPS:
        return [digit == "1" for digit in FEW_STEPS[steps][name]]
    flags = _grow(name, steps) if steps >= STEPS else _shrink(name, steps)
    return [*flags[:-1], True]


def _grow(name: str, steps: int) -> list[bool]:
    """Widen the bins in turn until they cover the request, then take the excess off the tail."""
    compute, cache = map(list, BINS[name])
    turns = [
        (sizes, index, max(1, sizes[index] * steps // (2 * STEPS)))
        for index in range(len(cache))
        for sizes in (compute, cache)
    ] + [(compute, -1, 1)]
    length = STEPS
    turn = 0
    while length < steps:
        sizes, index, growth = turns[turn % len(turns)]
        sizes[index] += growth
        length = length + growth
        turn = turn + 1
    return bins.trim(compute, cache, steps)


def _shrink(name: str, steps: int) -> list[bool]:
    """Scale each bin in proportion. The first two steps and the last always compute."""
    scale = steps / STEPS
    chosen = {0, 1, steps - 1}
    for span in bins.spans(*BINS[name]):
        start = min(round(span.start * scale), steps - 1)
        chosen.update(range(start, start + ceil(len(span) * scale)))
    # Rounding the bins up overspends: give back the steps that leave the smallest gaps, late ones first.
    kept = sorted(step for step in chosen if step < steps)
    lead = max(2, round(BINS[name][0][0] * scale))  # the opening steps matter most
    while len(kept) > max(4, round(sum(BINS[name][0]) * scale) + 1):
        kept.pop(min(reversed(range(lead, len(kept) - 1)), key=lambda at: kept[at + 1] - kept[at - 1]))
    return [step in kept for step in range(steps)]
