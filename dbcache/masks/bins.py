"""Compute and cache bins: runs of steps that alternate, starting with a run that computes."""

from collections.abc import Sequence
from itertools import zip_longest


def spans(compute: Sequence[int], cache: Sequence[int]) -> list[range]:
    """The steps of each compute bin."""
    result = []
    start = 0
    for computed, cached in zip_longest(compute, cache, fillvalue=0):
        result.append(range(start, start + computed))
        start += computed + cached
    return result


def fit(compute: Sequence[int], cache: Sequence[int], steps: int) -> list[bool]:
    """Bins that outlast the request are cut, as in cache-dit. Shorter ones stretch in proportion."""
    length = min(steps, sum(compute) + sum(cache))
    computed = spans(compute, cache)
    return [any(step * length // steps in span for span in computed) for step in range(steps)]


def trim(compute: Sequence[int], cache: Sequence[int], steps: int) -> list[bool]:
    """Take the steps that are too many off the last cache bin and the last compute bin, in turn."""
    compute = list(compute)
    cache = list(cache)
    for turn in range(sum(compute) + sum(cache) - steps):
        sizes = cache if cache and turn % 2 == 0 else compute
        sizes[-1] -= 1
        if not sizes[-1]:
            sizes.pop()
    return fit(compute, cache, steps)
