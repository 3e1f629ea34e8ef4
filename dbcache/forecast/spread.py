"""The nearly even plan that a search starts from."""

import functools
from itertools import pairwise

import numpy as np


@functools.lru_cache(maxsize=256)
def spread(steps: int, count: int, fixed: tuple[int, ...], start: int) -> tuple[int, ...]:
    """`count` steps: the `fixed` ones, and the others from `start` on, at nearly even distances.

    A schedule's authors have already put its steps where the picture changes. We are denser at the start, where
    errors grow most, and at the very end, where nothing later mends them.
    """
    progress = np.linspace(0, 1, steps)
    clock = np.cumsum(1 + 0.4 * np.exp(-progress / 0.3) + np.exp((progress - 1) / 0.1))
    edges = sorted({*fixed, steps})
    gaps = dict.fromkeys(pairwise(edges), 0)  # how many steps each is given
    room = {gap: range(max(gap[0] + 1, start), gap[1]) for gap in gaps}
    at = np.append(clock, clock[-1])
    for _ in range(min(count - len(fixed), sum(map(len, room.values())))):
        open_gaps = (gap for gap in gaps if gaps[gap] < len(room[gap]))
        gaps[max(open_gaps, key=lambda gap: (at[gap[1]] - at[gap[0]]) / (gaps[gap] + 1))] += 1
    plan = set(fixed)
    for (before, after), given in gaps.items():
        for wanted in np.linspace(at[before], at[after], given + 2)[1:-1]:
            plan.add(min((step for step in room[before, after] if step not in plan), key=lambda s: abs(at[s] - wanted)))
    return tuple(sorted(plan))
