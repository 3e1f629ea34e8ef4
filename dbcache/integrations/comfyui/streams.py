"""A latent's streams. ComfyUI packs video and audio into one tensor, and steps both on the video's sigmas."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dbcache.adapters.sigmas import denoiser_path, flow_sigma
from dbcache.forecast.path import Array, Path
from dbcache.forecast.prediction import LEAST_SIGMA, Conversion, Prediction
from dbcache.integrations.comfyui.job import Job


def packed_shapes(guider: Any) -> Sequence[torch.Size]:
    """Of the streams that are packed into one row. Empty for a latent with one stream."""
    conds = (cond for each in getattr(guider, "conds", {}).values() for cond in each or ())
    packed = (cond.get("model_conds", {}).get("latent_shapes") for cond in conds)
    return next((each.cond for each in packed if each is not None), ())


def stream_sizes(job: Job) -> list[int]:
    """The values in one sample of each."""
    shapes = packed_shapes(job.guider)
    sizes = [math.prod(shape[1:]) for shape in shapes]
    return sizes if sum(sizes) == job.noise[0].numel() else [job.noise[0].numel()]


def split(latent: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Each stream, of the shape (samples, 1, values)."""
    return tuple(torch.split(latent.reshape(len(latent), 1, -1), list(sizes), 2))


def stream_paths(job: Job, levels: Array, told: Sequence[float]) -> tuple[Path, ...]:
    """`told` is the sigma that the model gets at each step. It is filled in as the sampler runs."""
    path = replace(denoiser_path(levels, job.is_flow), unknown_sampler=True)
    flow = job.is_flow

    def as_told(own: Path, convert: Callable[[int, float], Conversion]) -> Path:
        """`convert` takes the sigma from which ComfyUI has made x0."""

        def prediction(step: int, sigma: float) -> Conversion:
            start, end = own.sigma[step : step + 2]
            part = (sigma - start) / (end - start) if end < start else 0
            return convert(step, float(flow_sigma(told[step], flow) + part * path.weight[step]))

        return replace(own, prediction=prediction)

    paths = [as_told(path, path.prediction) for _ in stream_sizes(job)]
    shift = _audio_shift(job)
    if shift is not None and len(paths) == 2:
        sigmas = _shifted(path.sigma, shift)
        audio = replace(path, sigma=sigmas, weight=np.diff(sigmas))
        convert: Prediction = functools.partial(_carried_audio, shift)
        if getattr(job.model_sampling, "audio_scale", 1) == 1:
            convert = functools.partial(_sloped_audio, shift)
            # Its steps are not quite Euler's over its own sigmas, and that difference is no edit.
            audio = replace(audio, weight=path.weight * _slope(path.sigma[:-1], shift), unknown_sampler=False)
        paths[1] = as_told(audio, convert)
    return tuple(paths)


def _audio_shift(job: Job) -> float | None:
    """What turns the video's sigmas into the audio's, where they differ. Among ComfyUI's models, MiniMax-H3's do."""
    network = job.guider.inner_model.diffusion_model
    options = job.options.get("transformer_options", {})
    video, audio = (
        options.get(f"minimax_h3_{name}", getattr(network, name, None))
        for name in ("sigma_shift_video", "sigma_shift_audio")
    )
    return float(audio / video) if video and audio else None


def _shifted(sigma: Array, shift: float) -> Array:
    return shift * sigma / (1 + (shift - 1) * sigma)


def _slope(sigma: Array, shift: float) -> Array:
    return shift / (1 + (shift - 1) * sigma) ** 2


def _sloped_audio(shift: float, step: int, sigma: float) -> Conversion:
    """ComfyUI 0.30 multiplies the audio's v by the slope of its sigma over the video's."""
    scale = max(sigma, LEAST_SIGMA) * float(_slope(np.array(sigma), shift))
    return Conversion(1, 1 / scale, -1 / scale)


def _carried_audio(shift: float, step: int, sigma: float) -> Conversion:
    """Later versions multiply the audio's x by the video's sigma over its own, which divides its x0 by `shift`."""
    sigma = max(sigma, LEAST_SIGMA)
    own = float(_shifted(np.array(sigma), shift))
    return Conversion(own / sigma, 1 / own, -shift / own)
