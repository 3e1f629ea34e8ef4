"""`cached_denoiser`: the step cache for any `x0 = model(x, sigma)`, with no knowledge of the sampler."""

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.experts import plain_expert
from dbcache.adapters.schedulers import Schedule, first_step_below
from dbcache.adapters.sigmas import NEAR, denoiser_path, flow_sigma, locate, read_sigmas
from dbcache.config import DBCacheConfig
from dbcache.config.model import given_config, unless_switched_off
from dbcache.engine.calls import ModelCall
from dbcache.engine.request import Request
from dbcache.forecast.path import Array
from dbcache.stats import Note, Reason, Stats
from dbcache.stepcache.loop import Loop

_SAMPLER = "the sampler"
_OFF_COURSE = "its calls do not go down the sigmas in order. Wrap the model anew for each run, with its sigmas"
_SEVERAL = "one step has calls for several latents or prompts. Wrap the function that does guidance and tiling"
_ODD_OUTPUT = "the output has another shape than x, or carries gradients: sample under torch.no_grad()"


def cached_denoiser(
    model: Callable[..., Tensor],
    sigmas: Any,
    config: DBCacheConfig | Mapping[str, Any] | None = None,
    *,
    flow: bool = False,
    boundary: float | None = None,
    **settings: Any,
) -> "CachedDenoiser":
    """Wrap `x0 = model(x, sigma, **extra)` for one run over `sigmas`. The result is called alike, and has `.stats`.

        x = sample_euler(cached_denoiser(model, sigmas, speedup=3), x, sigmas)

    Args:
        model: With its guidance inside, so that one call gives the x0 that the sampler steps on.
        sigmas: The falling noise levels of the steps, and the one at the end.
        flow: Whether x = (1 - sigma) x0 + sigma noise. Otherwise x = x0 + sigma noise.
        boundary: The sigma below which `model` hands over to a second expert.
    """
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}, but must be callable as model(x, sigma)")
    config = given_config(config, settings)
    levels = read_sigmas(sigmas, flow)
    if config.enabled and not config.skips_steps:
        raise ValueError(
            "cached_denoiser skips whole calls, so it takes speedup=, computed_steps= or plan=, "
            "and not the threshold rule"
        )
    switch = None
    if boundary is not None:
        switch = first_step_below(boundary, levels[:-1].tolist()) if flow else int((levels[:-1] >= boundary).sum())
    return CachedDenoiser(model, levels, config, flow, switch)


class CachedDenoiser:
    """It tells a request where each call lies. Attributes that it lacks are the model's."""

    def __init__(
        self, model: Callable[..., Tensor], sigmas: Array, config: DBCacheConfig, flow: bool, switch: int | None
    ) -> None:
        """`switch` is the second expert's first step."""
        self._model = model
        self._sigmas = sigmas
        self._rounded: dict[torch.dtype, list[float]] = {}  # the sigmas as the sampler has them
        self._flow = flow
        loop = Loop((denoiser_path(sigmas, flow),), _SAMPLER, is_known=True, solver=_SAMPLER).with_switch(switch)
        self._path = loop.path
        self._request = Request(
            unless_switched_off(config),
            Schedule(loop.path.steps),
            {id(self): plain_expert("model")},
            loop=replace(loop, jumps=list(filter(None, [loop.path.switch]))),
        )
        self._began = time.perf_counter()
        self._step = -1
        self._sigma = 0.0  # of the latest call
        self._first: tuple[Tensor, float] | None = None  # the first call's x and sigma, during the first step
        self._shape: torch.Size | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    @property
    def stats(self) -> Stats:
        return self._request.stats

    def __call__(self, x: Tensor, sigma: Any, *args: Any, **extra: Any) -> Tensor:
        request = self._request
        self._move_to(x, sigma)
        run = functools.partial(self._compute, x, sigma, args, extra, torch.is_grad_enabled())
        with torch.no_grad():  # whether gradients matter shows in the first output
            x0: Tensor = request.on_model_call(ModelCall(self, {"x": x, "args": args, **extra}, None, None, run))
        if request.clock.stage and self.stats.decisions[-1].reason in (Reason.NEW_BRANCH, Reason.NEW_INPUT):
            self.give_up(_SEVERAL)
        if self._shape is None and (x0.shape != x.shape or x0.requires_grad):
            self.give_up(_ODD_OUTPUT)
        self._shape = x.shape
        self.stats.completed = self._step == self.stats.steps - 1
        self.stats.seconds = time.perf_counter() - self._began
        if self.stats.completed and request.step_cache is not None:
            request.step_cache.check_budget()
        return x0

    def give_up(self, why: str) -> None:
        """Compute every call from now on."""
        if self._request.skips_steps:
            where = f" from step {self._step}" if any(each.skipped for each in self.stats.decisions) else ""
            self._request.note(Note("uncached_sampler", f"{_SAMPLER} runs uncached{where}, since {why}"))
            self._request.stop_caching()

    def close(self) -> None:
        """Free its tensors. Otherwise they live as long as it does."""
        self._request.close()
        self._first = None

    def _compute(self, x: Tensor, sigma: Any, args: Any, extra: Any, with_gradients: bool) -> Tensor:
        with torch.set_grad_enabled(with_gradients):
            return self._model(x, sigma, *args, **extra)

    def _move_to(self, x: Tensor, sigma: Any) -> None:
        told = sigma if isinstance(sigma, Tensor) else torch.as_tensor(sigma, dtype=torch.float64, device="cpu")
        levels = told.flatten().tolist()
        if told.dtype not in self._rounded:
            self._rounded[told.dtype] = torch.tensor(self._sigmas, device="cpu").to(told.dtype).tolist()
        grid = self._rounded[told.dtype]
        before = self._step
        self._step, on_course = locate(levels[0], grid, before)
        # A call a little past the second sigma must be followed by one at it. An adaptive sampler just goes on.
        is_second_of_step = self._step == before == 1 and not self._request.clock.stage
        passes_by = is_second_of_step and levels[0] < self._sigma < grid[1] * (1 - NEAR)
        self._sigma = levels[0]
        if not on_course or passes_by or len(set(levels)) > 1:
            self.give_up(_OFF_COURSE)
        elif self._shape not in (None, x.shape):
            self.give_up("the latent changed its shape")
        elif x.requires_grad and torch.is_grad_enabled():
            self.give_up(_ODD_OUTPUT)
        elif self._first and self._step == 0 and levels[0] == self._first[1] and not torch.equal(x, self._first[0]):
            self.give_up(_SEVERAL)
        self._first = (x.detach().clone(), levels[0]) if before < 0 else self._first if self._step == 0 else None

        start, end = self._path.sigma[self._step : self._step + 2]
        level = flow_sigma(levels[0], self._flow)
        stage = 0 if self._step > before else self._request.clock.stage + 1
        self._request.move_to(self._step, stage, float((level - start) / (end - start)) if end < start else 0)
