"""Checking a loop against its first step: how the latent moved shows what the model predicts, and more."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dbcache.forecast.path import Array, Path
from dbcache.forecast.prediction import Prediction, predicts_minus_v, predicts_v, predicts_x0

MOST_UNEXPLAINED = 0.5  # of the move's energy. Rounding to bf16, a mask and rescaled guidance each leave some
LENGTHS = (0.5, 2)  # of the step, over the assumed one


class FirstStep(NamedTuple):
    path: Path  # with the prediction that fits, and whether the loop adds noise
    samples: int  # in the batch, which may hold each of them once for each guidance branch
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
        is_new = self.unexplained > 0.25 and self.length > LENGTHS[0]
        return is_new and self.distance > 1.5 and abs(self.growth - 1) < 0.3


def read_first_step(path: Path, before: Array, after: Array, outputs: Array) -> FirstStep:
    """From sketches of the model's input at the first two steps, and of every branch's output at the first."""
    samples = _count_samples(after, len(outputs))
    before = before[:samples]
    after = after[:samples]
    if path.clips or not path.weight[0] or np.array_equal(before, after):
        return FirstStep(path, samples)

    branches = outputs.reshape(-1, *before.shape)
    candidates = dict.fromkeys([path.prediction, path.other_prediction, predicts_v, predicts_minus_v, predicts_x0])
    fits = {each: _fit(path, each, before, after, branches) for each in candidates}
    # As an x0, any small output explains a latent that merely loses noise, as the kept region of inpainting does.
    without_output = _fit(path, predicts_x0, before, after, 0 * branches[:1])
    most_for_x0 = max(0.7 * without_output.unexplained, 0.05)
    if path.prediction is not predicts_x0 and fits[predicts_x0].unexplained > most_for_x0:
        del fits[predicts_x0]
    good = [each for each, fit in fits.items() if fit.is_good and not path.adds_noise]
    if good:
        best = min(good, key=lambda each: fits[each].misfit + 0.05 * (each is not path.prediction))
        return FirstStep(replace(path, prediction=best), samples, uses_output=True)
    for each in [path.prediction, *([predicts_minus_v] if path.prediction is predicts_v else [])]:
        if fits[each].is_noise:
            return FirstStep(replace(path, prediction=each, adds_noise=True), samples, uses_output=True)
    uses_output = path.adds_noise or min(fit.unexplained for fit in fits.values()) < 0.9
    return FirstStep(path, samples, fits=path.adds_noise, uses_output=uses_output)


def _count_samples(latents: Array, output_rows: int) -> int:
    """Guidance in one batch gives the model the same latents several times over."""
    for samples in range(1, len(latents) + 1):
        divides = len(latents) % samples == 0 and output_rows % samples == 0
        if divides and (latents.reshape(-1, samples, latents.shape[1]) == latents[:samples]).all():
            return samples
    return 1


def _fit(path: Path, prediction: Prediction, before: Array, after: Array, outputs: Array) -> _Fit:
    conversion = prediction(0, path.sigma[0])
    x = conversion.to_x * before.ravel()
    move = prediction(1, path.sigma[1]).to_x * after.ravel() - x
    v = conversion.from_x * x + conversion.from_output * outputs.reshape(len(outputs), -1)
    steps = (path.sigma[1] - path.sigma[0]) * v.T  # a column for each branch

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
