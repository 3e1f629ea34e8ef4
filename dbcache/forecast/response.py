"""How a prediction answers an error in the sample: assumed from the model's roughness, or fitted to cached runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dbcache.adapters.solver import Array, LinearSolver
from dbcache.forecast.motion import unfiltered

USUAL_GROWTH = 0.25


class Response(NamedTuple):
    """For each step, and for a sample that is scaled as in flow matching.

    A fresh error lies among the directions in which the uncached run moves. The prediction follows a share of it,
    and scatters some into new directions. Those it keeps, and they grow while there is still much noise.
    """

    follows: Array
    scatters: Array
    growth: float

    def keeps(self, level: Array) -> Array:
        return (1 + self.growth * level**2) / (1 - 0.97 * level)


class Answer(NamedTuple):
    """What one computed step of a cached run showed."""

    level: float
    follows: float
    scatters: float


def assumed_response(level: Array, roughness: float) -> Response:
    """An error counts against the signal that there is so far, which is why early ones grow."""
    signal, rough = 1 - level, roughness / 5
    pushes_back = max(0.6 + 0.2 * np.log(rough), 0) * level / (signal + 0.03)  # as guidance does
    follows = 0.6 * signal / (signal**2 + (level / 7) ** 2) - pushes_back
    scatters = 0.36 * rough**0.3 / (signal + 0.3 * rough**-0.5 * level)
    passes = unfiltered(level)
    return Response(follows + passes * (1 - follows), (1 - passes) * scatters, USUAL_GROWTH)


def with_fresh_noise(sampler: LinearSolver, computed: int, step: int) -> list[float]:
    """A skipped step's prediction, in weights of its sample and of the computed step's sample and prediction.

    It follows the noise that the scheduler has added since: fully at first, as that decides the layout, and less
    near the end, where an excess would stay in the picture. Latents with much fine detail need most of it even then.
    """
    signal, noise = sampler.signal, sampler.noise
    follows = (0.7 + 0.3 * sampler.level[step]) / (signal + noise)[step]
    kept = noise[step] / max(noise[computed], 1e-9)
    return [float(follows), float(-follows * kept), float(1 - follows * (signal[step] - kept * signal[computed]))]


def answer_of(level: float, directions: Array, in_sample: Array, in_prediction: Array) -> Answer:
    """From a step's two errors. The rows of `directions` are orthonormal, and span the uncached run."""
    fresh = directions @ in_sample @ directions
    old = in_sample - fresh
    follows, keeps = (in_prediction @ part / (part @ part + 1e-30) for part in (fresh, old))
    scatters = np.linalg.norm(in_prediction - follows * fresh - keeps * old) / (np.linalg.norm(fresh) + 1e-15)
    return Answer(level, float(follows), float(scatters))


def fit_answers(level: Array, answers: Sequence[Answer]) -> tuple[Array, Array]:
    """Smooth curves for `follows` and `scatters`. The median at each level leaves out a run that took another turn."""
    seen = sorted({answer.level for answer in answers})
    medians = np.array([np.median([answer for answer in answers if answer.level == at], axis=0) for at in seen])

    def clock(level: Array) -> Array:
        return np.log((1.03 - level) / (level + 0.3))

    near = np.exp(-0.5 * ((clock(level)[:, None] - clock(medians[:, 0])) / 0.35) ** 2) + 1e-12
    # Both fall about as the signal rises, so their products with it are what is smooth.
    follows, scatters = (near @ (values * (1.05 - medians[:, 0])) / near.sum(1) for values in medians.T[1:])
    return follows / (1.05 - level), scatters / (1.05 - level)
