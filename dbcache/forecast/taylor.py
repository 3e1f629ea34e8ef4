"""TaylorSeer (Liu et al., 2025): extrapolate by finite differences between computed steps."""

import math
from collections.abc import Sequence

# cache-dit takes no difference at an expert's first three steps, and the same settings must give the same picture.
FIRST_SLOPE = 3


def taylor_weights(computed: Sequence[int], step: int) -> list[float]:
    """The weight of each computed step's value in the forecast for `step`. One computed step gives reuse.

    The differences are linear in the values, so we keep the values, and a forecast is one weighted sum.
    Steps count from the expert's first.
    """
    differences: list[list[float]] = []
    for i, at in enumerate(computed):
        latest = [[float(i == j) for j in range(len(computed))]]
        for earlier in differences if at >= FIRST_SLOPE else ():
            gap = at - computed[i - 1]
            latest.append([(new - old) / gap for new, old in zip(latest[-1], earlier, strict=True)])
        differences = latest
    ahead = step - computed[-1]
    return [
        sum(difference[j] * ahead**order / math.factorial(order) for order, difference in enumerate(differences))
        for j in range(len(computed))
    ]
