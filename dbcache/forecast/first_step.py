"""Checking a loop against its first step: how the latent moved shows what the model predicts, and more."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dbcache.forecast.batch import Batch, find_batch
from dbcache.forecast.path import Array, Path
from dbcache.forecast.prediction import Conversion, Prediction, predicts_minus_v, predicts_v, predicts_x0

MOST_UNEXPLAINED = 0.5  # of the move's energy. Rounding to bf16, a mask and rescaled guidance each leave some
LENGTHS = (0.5, 2)  # of the step, over the assumed one
# These tell added noise. It leaves a part of the move unexplained, moves the latent far, and hardly changes its size.
NOISE_UNEXPLAINED = 0.25
NOISE_DISTANCE = 1.5
NOISE_GROWTH = 0.3
HOSTS_ADVANTAGE = 0.05  # by which another prediction must fit better than the one that the host has told
WELL_EXPLAINED = 0.1
NOT_EXPLAINED = 0.9


class FirstStep(NamedTuple):
    path: Path  # with the prediction that fits, and whether the loop adds noise
    batch: Batch
    fits: bool = True  # whether the step is that of Euler's method on that path, or one that adds noise
    uses_output: bool | None = None  # whether the output has any part in the step. None if the latent did not move


class _Fit(NamedTuple):
    unexplained: float
    length: float  # where the latent moved
    mean_length: float  # over all of it. Reference tokens stand still, and so do values that rounding holds back
    distance: float  # that the latent moved, over the assumed step's
    growth: float  # the latent's size after the step, over what it should be

    @property
    def misfit(self) -> float:
        return self.unexplained + max(1 - self.length, self.mean_length - 1, 0)

    @property
    def is_good(self) -> bool:
        return self.unexplained < MOST_UNEXPLAINED and self.length > LENGTHS[0] and self.mean_length < LENGTHS[1]

    @property
    def is_noise(self) -> bool:
        """Fresh noise takes the place of old: the latent moves far, in a new direction, and keeps its size."""
        is_new = self.unexplained > NOISE_UNEXPLAINED and self.length > LENGTHS[0]
        return is_new and self.distance > NOISE_DISTANCE and abs(self.growth - 1) < NOISE_GROWTH


def read_first_step(path: Path, step: int, before: Array, after: Array, outputs: Array) -> FirstStep:
    """From sketches of the model's input at a `step` and the next, and of every branch's output at the former."""
    batch = find_batch(after, len(outputs))
    before, after, branches = (batch.by_branch(torch.from_numpy(each)).numpy() for each in (before, after, outputs))
    before = before[0]
    after = after[0]
    if path.clips or path.sigma[step] == path.sigma[step + 1] or np.array_equal(before, after):
        return FirstStep(path, batch)

    candidates = dict.fromkeys([path.prediction, path.other_prediction, predicts_v, predicts_minus_v, predicts_x0])
    fits = {each: _fit(path, step, each, before, after, branches) for each in candidates}
    # As an x0, any small output explains a latent that merely loses noise, as the kept region of inpainting does.
    without_output = _fit(path, step, predicts_x0, before, after, 0 * branches[:1])
    most_for_x0 = max(0.7 * without_output.unexplained, 0.05)
    if path.prediction is not predicts_x0 and fits[predicts_x0].unexplained > most_for_x0:
        del fits[predicts_x0]
    good = [each for each, fit in fits.items() if fit.is_good and not path.adds_noise]
    if good:
        best = min(good, key=lambda each: fits[each].misfit + HOSTS_ADVANTAGE * (each is not path.prediction))
        return FirstStep(replace(path, prediction=best), batch, uses_output=True)
    for each in [path.prediction, *([predicts_minus_v] if path.prediction is predicts_v else [])]:
        if fits[each].is_noise:
            return FirstStep(replace(path, prediction=each, adds_noise=True), batch, uses_output=True)
    if (scaled := fits[predicts_v]).unexplained < WELL_EXPLAINED and path.prediction is predicts_v and scaled.length:
        # Either the sigmas are wrong, or the loop scales the output. A host that is sure of them knows which.
        path = replace(path, prediction=lambda step, sigma: Conversion(1, 0, scaled.length))
    uses_output = path.adds_noise or min(fit.unexplained for fit in fits.values()) < NOT_EXPLAINED
    return FirstStep(path, batch, fits=path.adds_noise, uses_output=uses_output)


def moves_as_far(path: Path, step: int, before: Array, after: Array, outputs: Array) -> bool:
    """All that can be checked of a model whose output has another layout than its input."""
    length = path.sigma[step] - path.sigma[step + 1]
    if path.adds_noise or not length or np.array_equal(before, after):
        return True
    return 0.6 < _ratio(after - before, length * outputs) < 1.7


def _fit(path: Path, step: int, prediction: Prediction, before: Array, after: Array, outputs: Array) -> _Fit:
    conversion = prediction(step, path.sigma[step])
    x = conversion.to_x * before.ravel()
    move = prediction(step + 1, path.sigma[step + 1]).to_x * after.ravel() - x
    v = conversion.from_x * x + conversion.from_output * outputs.reshape(len(outputs), -1)
    steps = (path.sigma[step + 1] - path.sigma[step]) * v.T  # a column for each branch

    moved = (before != after).ravel()
    guidance = np.linalg.lstsq(steps[moved], move[moved], rcond=1e-5)[0]
    residual = move[moved] - steps[moved] @ guidance
    return _Fit(
        unexplained=_ratio(residual, move[moved]) ** 2,
        length=float(guidance.sum()),
        mean_length=float(np.linalg.lstsq(steps, move, rcond=1e-5)[0].sum()),
        distance=_ratio(move, steps[:, 0]),
        growth=_ratio(x + move, x + steps[:, 0]),
    )


def _ratio(one: Array, other: Array) -> float:
    return float(np.linalg.norm(one) / (np.linalg.norm(other) + 1e-30))
