"""`cached_denoiser`: the step cache for any `x0 = model(x, sigma)`, with no knowledge of the sampler.

A step's first call is computed or forecast, by the plan. A sampler's further calls in that step are forecast, unless
the budget has calls to spare. The payback is spread over all later outputs, since a multistep sampler would magnify
a jolt. Meanwhile the model sees x as it would be with all of it paid.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.tensors import signature_of
from dbcache.config import DBCacheConfig
from dbcache.config.model import given_config, plain_values, unless_switched_off
from dbcache.engine.branches import Branches
from dbcache.forecast import constants
from dbcache.forecast.forecaster import Forecaster
from dbcache.forecast.path import Array, Path
from dbcache.forecast.prior import Prior
from dbcache.masks import fit_mask
from dbcache.stats import Decision, Note, Reason, Stats, logger
from dbcache.stepcache.sigmas import locate, read_sigmas
from dbcache.stepcache.steering import Steering, computed_steps
from dbcache.stepcache.tape import Tape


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
    config, levels = given_config(config, settings), read_sigmas(sigmas, flow)
    if config.enabled and not config.skips_steps:
        raise ValueError("cached_denoiser skips whole calls, so it takes speedup= or plan=, and not the threshold rule")
    switch = 0 if boundary is None else int((levels[:-1] >= boundary).sum()) % (len(levels) - 1)
    return CachedDenoiser(model, levels, config, flow, Host(switch=switch or None))


class Host(NamedTuple):
    """What a host may know of a run beforehand."""

    sampler: str = "the sampler"
    switch: int | None = None  # the second expert's first step
    jumps: Collection[int] = ()  # the steps at which the conditioning changes
    guidance: Mapping[str, float] = {}
    tape: Tape | None = None


class CachedDenoiser:
    """Its tensors live as long as it does. Attributes that it lacks are the model's."""

    def __init__(self, model: Callable[..., Tensor], sigmas: Array, config: DBCacheConfig, flow: bool, host: Host):
        self._model, self._sigmas, self._flow, self._host = model, sigmas, flow, host
        config, steps = unless_switched_off(config), len(sigmas) - 1
        self.stats, self._began = Stats(steps, config=plain_values(config)), time.perf_counter()
        self._steering = Steering(config, steps, self._note, host.tape)
        # v magnifies the error of a model that predicts noise, as those of the other kind mostly do.
        path = Path.euler(sigmas.clip(max=1)) if flow else replace(Path.euler(sigmas / (1 + sigmas)), blur=1 + sigmas)
        self._prior = Prior(replace(path, switch=host.switch))
        self._jumps = set(filter(None, [host.switch, *host.jumps]))
        self._plan = [step for step, computes in enumerate(fit_mask(config.plan, steps, 1, "plan")) if computes]
        self._off: Reason | None = None if config.enabled else Reason.DISABLED
        self._step, self._computed, self._calls = -1, 0, Counter[int]()  # the latest computed step; the calls by step
        self._branches, self._untouched = Branches(watches=True), True
        self._forecaster: Forecaster | None = None
        self._last: tuple[Tensor, float, Tensor] | None = None  # the latest call's x, sigma and v, in the path's terms
        self._push: Tensor | None = None  # added to every v, it brings the paybacks to x by the end

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def __call__(self, x: Tensor, sigma: Any, *args: Any, **extra: Any) -> Tensor:
        told = torch.as_tensor(sigma, dtype=None if isinstance(sigma, Tensor) else torch.float64)
        grid = torch.tensor(self._sigmas, device="cpu").to(told.dtype).tolist()  # as the sampler has rounded them
        levels, before = told.flatten().tolist(), self._step
        self._step, on_course = locate(levels[0], grid, before)
        opens = self._step > before
        self._calls[self._step] += 1
        self.stats.completed = self._step == self.stats.steps - 1
        self.stats.seconds = time.perf_counter() - self._began
        if self._off is None:
            to_x = 1 if self._flow else 1 / (1 + levels[0])
            rows = x.reshape(len(x), -1).to(torch.promote_types(x.dtype, torch.float32)) * to_x
            self._branches.next_step()
            arguments = {"x": x, "args": args, **extra}
            changed = self._branches.identify("", None, arguments, signature_of(arguments))[1] and before >= 0
            if why := self._why_lost(rows, levels[0] * to_x, on_course and len(set(levels)) == 1, opens, changed):
                self.give_up(why)
        if self._off is not None:
            self._record(self._off)
            return self._model(x, sigma, *args, **extra)

        level, reason = levels[0] * to_x, self._decide(opens, changed)
        paid = rows if self._push is None else rows.add(self._push, alpha=self._prior.path.sigma[-1] - level)
        given = x if paid is rows or not reason else (paid / to_x).view(x.shape).to(x.dtype)
        x0 = self._model(given, sigma, *args, **extra) if reason else None
        self._record(reason)
        if x0 is not None and (x0.shape != x.shape or (x0.requires_grad and torch.is_grad_enabled())):
            self.give_up("the output has another shape than x, or carries gradients: sample under torch.no_grad()")
            return x0
        v = self._answer(paid, level, None if x0 is None else (paid - x0.reshape(rows.shape)) / level, opens)
        return x0 if x0 is not None and self._untouched else rows.sub(v, alpha=level).view(x.shape).to(x.dtype)

    def give_up(self, why: str) -> None:
        """Compute every call from now on."""
        where = f" from step {self._step}" if any(each.skipped for each in self.stats.decisions) else ""
        if self._off is None:
            self._note(Note("uncached_sampler", f"{self._host.sampler} runs uncached{where}, since {why}"))
        self.close()

    def close(self) -> None:
        """Free its tensors."""
        self._off, self._forecaster, self._last, self._push = self._off or Reason.UNFOLLOWED, None, None, None
        self._branches = Branches(watches=True)

    def conclude(self, result: Tensor) -> None:
        """A host that sees the run's result tells it here."""
        if self._forecaster is not None:
            rows = result.reshape(len(result), -1).float() / (1 if self._flow else 1 + self._sigmas[-1])
            self._steering.conclude(self._forecaster, rows, self._prior)
            self.stats.estimated_error = self._steering.estimated_error

    def _why_lost(self, x: Tensor, sigma: float, on_course: bool, opens: bool, changed: bool) -> str | None:
        if not on_course:
            return "its calls do not go down the sigmas in order. Wrap the model anew for each run, with its sigmas"
        if self._last is None:
            return None
        if x.shape != self._last[0].shape:
            return "the latent changed its shape"
        again = self._step == 0 and sigma == self._last[1] and not torch.equal(x, self._last[0])
        if not opens and (changed or again):
            return "one step has calls for several latents or prompts. Wrap the function that does guidance and tiling"
        return None

    def _decide(self, opens: bool, changed: bool) -> Reason | None:
        """Why this call computes, if it does."""
        step, speedup = self._step, self._steering.speedup
        if changed:
            self._jumps.add(step)
        if step == 0 or (opens and step == self._host.switch):
            return Reason.FIRST
        if speedup is None or speedup == 1:
            planned = speedup == 1 or step in self._plan
        else:
            # The last step, to a sigma of 0, takes one call in any sampler.
            each, left = max(self._calls[step - 1], self._calls[step]), self.stats.steps - 1 - step
            foreseen = self._calls.total() + (each - self._calls[step] + each * (left - 1) + 1 if left else 0)
            spare = computed_steps(foreseen, speedup) - self.stats.blocks_run
            if opens:
                self._replan(min(max(spare, 0), left + 1), changed)
            planned = step in self._plan if opens else spare > left
        return Reason.PLAN if planned else Reason.NEW_BRANCH if opens and step in self._jumps else None

    def _replan(self, count: int, changed: bool) -> None:
        step, jumps = self._step, sorted(self._jumps)
        if step == 1 or changed or count != sum(planned >= step for planned in self._plan):
            # A gap that ends at a jump gets no payback, so the step before computes too, if calls are plenty.
            before = [jump - 1 for jump in self._host.jumps] if count >= 4 * len(jumps) else []
            required = [*jumps, *range(min(self._steering.config.forced_steps, self.stats.steps)), *before]
            self._plan = self._steering.plan(self._prior, self._computed, step, count, required)

    def _answer(self, x: Tensor, sigma: float, v: Tensor | None, opens: bool) -> Tensor:
        """The v for the sampler to step with, from the model's own if that was computed."""
        step, path, shift = self._step, self._prior.path, None
        if self._forecaster is None or self._last is None:
            assert v is not None
            self._prior = Prior(path, x.shape[1])
            self._steering.begin(self._prior, self._host.sampler, False, self._host.guidance, SyncGroup(), named=True)
            forecaster = self._forecaster = Forecaster(self._prior, v)
        else:
            # What Euler's method does not explain of x, such as fresh noise, moves v too.
            forecaster, (last_x, last_sigma, last_v) = self._forecaster, self._last
            outside = (x - last_x).sub_(last_v, alpha=sigma - last_sigma)
            forecaster.v = forecaster.v.add(outside, alpha=(1 - constants.CONSTANTS.follows_noise) / max(sigma, 1e-3))
            if opens and v is not None:
                if step in self._jumps:
                    forecaster.jump(step, v)
                shift, self._computed = forecaster.update(step, v), step
                v = forecaster.v
        if opens:
            self._steering.see(x)
            if v is not None and self._steering.measures:
                shift = self._steering.mend(step, x, forecaster, shift)
        if shift is not None:
            x, push = x + shift, shift / (path.sigma[-1] - path.sigma[step])
            self._push = push if self._push is None else self._push + push
        self._untouched &= v is not None and shift is None
        if v is None:
            v, part = forecaster.predict(step), (sigma - path.sigma[step]) / path.weight[step]
            if opens:
                forecaster.record(step, v)
            elif part > 0:
                v = v.lerp(forecaster.predict(step + 1), float(part))
        self._last = x, sigma, v
        self.stats.bytes_held = max(
            self.stats.bytes_held, forecaster.nbytes + (2 + (self._push is not None)) * x.nbytes
        )
        return v if self._push is None else v + self._push

    def _record(self, reason: Reason | None) -> None:
        stats, speedup = self.stats, self._steering.speedup
        call = str(self._calls[self._step] - 1)
        stats.decisions.append(Decision(self._step, "model", call, reason is None, reason or Reason.PLAN))
        stats.blocks_run += reason is not None
        stats.blocks_total += 1
        missed = speedup and stats.completed and stats.blocks_run > max((stats.blocks_total + 1) / speedup, 1)
        if missed and self._off is None:
            why = "the first step computes, as does each with other conditioning"
            self._note(Note("speedup_missed", f"speedup={speedup:g} was missed, because {why}"))

    def _note(self, note: Note) -> None:
        if self.stats.add(note) and self._host.tape is None:
            logger.log(logging.WARNING if note.warns else logging.INFO, note.text)
