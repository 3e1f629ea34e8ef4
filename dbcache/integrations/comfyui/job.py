"""What ComfyUI hands a sampler, and what can be read from that before the first call."""

import importlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dbcache.adapters.sigmas import NEAR
from dbcache.config.profile import MAX_STEPS
from dbcache.forecast.path import Array

Callback = Callable[[int, Tensor, Tensor, int], Any]  # takes the step, x0, x and the number of steps

_UNSUITED = {
    "dpm_fast|dpm_adaptive|ar_video": "it chooses its own sigmas. For a speedup, choose euler or dpmpp_2m",
    "dpmpp_2s_ancestral_cfg_pp": "it steps on the difference of two calls, which a forecast gets wrong. For a speedup, "
    "choose euler_cfg_pp",
    "dpmpp_2m_sde.*": "it does as well with fewer steps. Lower those, or choose er_sde",
}


@dataclass(frozen=True)
class Job:
    """One run of a sampler."""

    sampler: Any
    guider: Any
    sigmas: Tensor
    options: dict[str, Any]  # the run's model_options
    noise: Tensor
    latent: Tensor | None
    mask: Tensor | None

    @property
    def name(self) -> str:
        return _name_of(self.sampler)

    @property
    def model_sampling(self) -> Any:
        return self.guider.inner_model.model_sampling

    @property
    def is_flow(self) -> bool:
        return isinstance(self.model_sampling, importlib.import_module("comfy.model_sampling").CONST)

    @property
    def conds(self) -> list[dict[str, Any]]:
        return [cond for each in getattr(self.guider, "conds", {}).values() for cond in each or ()]

    @property
    def levels(self) -> Array:
        """The sigmas without their padding: a first 0 keeps ComfyUI from adding noise, and a last may be doubled."""
        levels = np.array(self.sigmas.tolist(), dtype=np.float64)
        noisy = np.flatnonzero(levels)
        return levels[noisy[0] : noisy[-1] + 2] if len(noisy) else levels[:0]

    @property
    def most_steps(self) -> int:
        """After which the sampler will stop, whatever its sigmas. RES4LYF's samplers say so in an option."""
        limits = [_options_of(sampler).get("steps_to_run") for sampler in _samplers_in(self.sampler)]
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=MAX_STEPS)

    @property
    def guidance(self) -> dict[str, float]:
        """The settings that a profile must fit."""
        scales = {key: value for key, value in vars(self.guider).items() if "cfg" in key} | _options_of(self.sampler)
        scales["guidance"] = (getattr(self.guider, "conds", {}).get("positive") or [{}])[0].get("guidance")  # FLUX's
        numbers = {key: float(value) for key, value in scales.items() if isinstance(value, int | float)}
        return {key: value for key, value in numbers.items() if binds_profile(key)}

    def why_uncached(self) -> str | None:
        levels = self.levels
        for sampler in _samplers_in(self.sampler):
            for pattern, why in _UNSUITED.items():
                if re.fullmatch(pattern, _name_of(sampler)):
                    return why
        if type(self.options.get("model_function_wrapper")).__name__ == "SpotDiffusion":
            return "SpotDiffusion hides its seams by moving its tiles at every step. Choose Mixture of Diffusers"
        if len(levels) < 2 or (levels == levels[0]).all():
            return "its sigmas hold no step"
        if not (np.diff(levels) <= 0).all():
            return "its sigmas rise, as in unsampling or a restart. Only denoising can be forecast"
        if levels[-1] < 0 or (self.is_flow and levels[0] > 1 + NEAR):
            return f"its sigmas run from {levels[0]:g} to {levels[-1]:g}, beyond this model's. Use BasicScheduler"
        if len(levels) > MAX_STEPS + 1:
            return f"it has more than {MAX_STEPS:,} steps"
        return None


def binds_profile(option: str) -> bool:
    """Whether a profile must fit this option of a sampler. It holds for any seed."""
    return "seed" not in option


def _name_of(sampler: Any) -> str:
    function = getattr(sampler, "sampler_function", sampler)
    return re.sub("^sample_|_function$", "", getattr(function, "__name__", type(function).__name__))


def _options_of(sampler: Any) -> dict[str, Any]:
    return getattr(sampler, "extra_options", {})


def _samplers_in(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    yield sampler
    for option in _options_of(sampler).values():
        if hasattr(option, "sampler_function"):
            yield from _samplers_in(option)
