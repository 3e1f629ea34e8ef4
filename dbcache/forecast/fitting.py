"""Fitting the weights of one plan to real cached runs, which show how the model answers being off its path.

The runs come one after another. Each steers by the fit to all the runs so far, itself included.
"""

import numpy as np

from dbcache.forecast.sampler import Array


class Fitter:
    def __init__(self) -> None:
        self._runs: list[object] = []
        self._sums: dict[tuple[tuple[int, ...], int], tuple[Array, Array]] = {}  # the normal equations
        self._weights: dict[tuple[tuple[int, ...], int], Array] = {}

    def begin(self, run: object) -> bool:
        """Whether this is the first loop of `run`."""
        first = not any(run is other for other in self._runs)
        self._runs.append(run)
        return first

    def fit(self, computed: tuple[int, ...], landing: int, known: Array, wanted: Array, expected: Array) -> Array:
        """Add a run's rows `known` and their target, and return the weights that land best over all runs."""
        gram, overlap = known @ known.T, known @ wanted
        ridge = 1e-9 * np.trace(gram) * np.eye(len(gram))
        own = np.linalg.solve(gram + ridge, overlap + ridge @ expected)
        # Each run counts by its relative error, as in a mean of PSNRs, or the one that is hardest would decide.
        share = 1 / (np.square(own @ known - wanted).sum() + 1e-9 * np.trace(gram))
        left, right = self._sums.get((computed, landing), (0.0, 0.0))
        left, right = left + share * (gram + ridge), right + share * (overlap + ridge @ expected)
        self._sums[computed, landing] = left, right
        weights = self._weights[computed, landing] = np.asarray(np.linalg.solve(left, right), dtype=np.float64)
        return weights

    def result(self) -> tuple[tuple[int, ...], tuple[tuple[float, ...], ...]] | None:
        """The plan and its weights, unless the runs took different steps."""
        if not self._weights:
            return None
        plan = max((computed for computed, _ in self._weights), key=len)
        if [computed for computed, _ in self._weights] != [plan[: i + 1] for i in range(len(plan))]:
            return None
        return plan, tuple(tuple(weights.tolist()) for weights in self._weights.values())
