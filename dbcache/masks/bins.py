"""Compute and cache bins: runs of steps that alternate, starting with a run that computes."""

from collections.abc import Sequence
from itertools import zip_longest


def spans(compute: Sequence[int], cache: Sequence[int]) -> list[range]:
    """The steps of each compute bin."""
    result, start = [], 0
    for computed, cached in zip_longest(compute, cache, fillvalue=0):
        result.append(range(start, start + computed))
        start += computed + cached
    return result


def fit(compute: Sequence[int], cache: Sequence[int], steps: int) -> list[bool]:
    """Bins that outlast the request are cut, as in cache-dit. Shorter ones stretch in proportion."""
    length = min(steps, sum(compute) + sum(cache))
    computed = spans(compute, cache)
    return [any(step * length // steps in span for span in computed) for step in range(steps)]
