"""The baselines: fewer steps, cache-dit and diffusers' caches, each swept over its settings.

Of diffusers' caches only TextKVCache is left out: it is lossless, and fits one model.
"""

import ast
import io
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch

from dbcache.adapters.models import find_blocks, find_experts
from dbcache.bench.methods import Generation, Setting, fewer_steps
from dbcache.bench.pipelines import generate
from dbcache.bench.ulysses import from_main, world_size


def sweep(quick: bool = False) -> list[Setting]:
    """Every peer's settings; `quick` keeps one of each method."""
    settings = list(_settings())
    if quick:
        methods = [list(group) for _, group in groupby(settings, lambda setting: setting.method)]
        return [group[len(group) // 3] for group in methods]
    return settings


def _settings() -> Iterator[Setting]:
    for factor in (1.5, 2, 2.5, 3, 3.5, 4, 5):
        yield fewer_steps(factor)

    # Warm-up 8 is cache-dit's default, and 4 the serving stacks'.
    options: Any
    for options in (
        {"warmup": 8, "fn": 8, "threshold": 0.08},
        {"warmup": 4, "threshold": 0.24, "max_consecutive": 3},
        *({"warmup": 4, "threshold": threshold, "taylor": 1} for threshold in (0.12, 0.24, 0.8)),
        *({"warmup": 4, "mask": mask, "taylor": 1} for mask in ("fast", "ultra")),
        *({"warmup": 4, "every": every, "taylor": 1} for every in (4, 6, 9)),
        *({"warmup": 4, "every": every} for every in (7, 24)),
        {"warmup": 2, "threshold": 0.16, "taylor": 1},
        *({"warmup": 2, "every": every, "taylor": 1} for every in (4, 5, 7, 10)),
        *({"warmup": 1, "every": every, "taylor": 2} for every in (4, 5)),
    ):
        yield _setting("cache-dit", _cache_dit, options["warmup"] >= 4, **options)

    for threshold in (0.08, 0.12, 0.17, 0.25, 0.4):
        yield _setting("FirstBlockCache", _first_block, threshold=threshold)

    for warmup, span, intervals, extra in (
        (3, "lite", (3, 4, 5, 7, 14), {}),
        (3, "blocks", (4, 6), {}),
        (3, "lite", (4,), {"order": 2}),
        (3, "lite", (5,), {"tail": 1}),
        (1, "lite", (3, 4, 5, 6), {}),
        (1, "blocks", (3, 4, 5), {}),
        (1, "lite", (3, 4, 5), {"order": 2}),
        (1, "lite", (4, 6), {"tail": 1}),
    ):
        for interval in intervals:
            options = {"warmup": warmup, "span": span, "interval": interval, **extra}
            yield _setting("TaylorSeer", _taylorseer, warmup == 3, **options)

    yield _setting("SeaCache", _seacache, threshold=0.25, max_consecutive=2)
    for threshold in (0.22, 0.3, 0.37, 0.45, 0.55, 0.7, 0.9):
        yield _setting("SeaCache", _seacache, threshold=threshold, max_consecutive=0)
    for limit in (2, 3, 4):
        yield _setting("SeaCache", _seacache, threshold=10, max_consecutive=limit)

    ratios: list[list[float]] = []  # for each expert; calibrated when first needed
    for retention, threshold, max_skip in (
        (0.2, 0.06, 3),
        (0.2, 0.24, 5),
        (0.2, 2, 10),
        (0.1, 0.24, 3),
        (0.1, 0.5, 5),
        (0.1, 2, 8),
        (0.05, 10, 2),
        (0.05, 10, 3),
        (0.05, 10, 5),
    ):
        options = {"retention": retention, "threshold": threshold, "max_skip": max_skip}
        yield _setting("MagCache", partial(_magcache, ratios=ratios), retention == 0.2, **options)

    for interval in (2, 4):
        yield _setting("PyramidAttentionBroadcast", _broadcast, interval=interval)
    for interval in (2, 4):
        yield _setting("FasterCache", _fastercache, interval=interval)


def _setting(method: str, install: Callable[..., None], default: bool = True, **options: Any) -> Setting:
    name = " ".join(f"{name}={value}" for name, value in options.items())
    return Setting(method, name, partial(install, **options), default_warmup=default)


def _cache_dit(
    generation: Generation,
    *,
    warmup: int,
    fn: int = 1,
    threshold: float = 1,
    max_consecutive: int = -1,
    taylor: int = 0,
    mask: str | None = None,
    every: int | None = None,
) -> None:
    """`mask` is one of its presets, and `every` an even mask that computes the last step; both are static."""
    import cache_dit

    pipe = generation.pipe
    loop = generation.loop
    _isolate(generation)
    # cache-dit patches the pipeline's class and picks its adapter by the class's name, so it gets a subclass.
    original = type(pipe)
    name = next(cls.__name__ for cls in original.__mro__ if cls.__module__.startswith("diffusers."))
    pipe.__class__ = type(name, (original,), {})
    generation.cleanup.callback(setattr, pipe, "__class__", original)

    total = len(loop.per_step)
    whole = cache_dit.steps_mask(total_steps=total, mask_policy=mask) if mask else None
    configs = []
    start = 0
    for index, steps in enumerate(loop.steps.values()):
        warm = warmup if index == 0 or fn > 1 else min(warmup, 2)  # as the serving stacks set a second expert
        # cache-dit reads a mask from its start for each expert, so each gets its own part.
        part = [1, *whole[start + 1 : start + steps]] if whole else None
        if every:
            part = [int(step < warm or (step - warm + 1) % every == 0) for step in range(steps)]
            part[-1] |= start + steps == total
        start += steps
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=fn,
            residual_diff_threshold=threshold,
            max_warmup_steps=warm,
            max_continuous_cached_steps=max_consecutive,
            enable_separate_cfg=loop.passes > total,
            steps_computation_mask=part,
            steps_computation_policy="static" if part else "dynamic",
        )
        configs.append(config)
    modifiers = [cache_dit.ParamsModifier(cache_config=config) for config in configs]
    cache_dit.enable_cache(
        pipe,
        cache_config=configs[0],
        calibrator_config=cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=taylor) if taylor else None,
        params_modifiers=modifiers if len(configs) > 1 else None,
    )


def _first_block(generation: Generation, *, threshold: float) -> None:
    from diffusers import FirstBlockCacheConfig

    if world_size() > 1:
        raise ValueError("each rank would decide on its own shard, and the ranks could hang")
    _enable(generation, lambda _: FirstBlockCacheConfig(threshold=threshold))


def _taylorseer(
    generation: Generation, *, warmup: int, span: str, interval: int, order: int = 1, tail: int = 0
) -> None:
    """Forecast the last block's output ("blocks") or the model's ("lite"), and compute the last `tail` steps.

    By default TaylorSeer forecasts only the attention layers, which saves less than half of the work.
    """
    from diffusers import TaylorSeerCacheConfig

    pipe = generation.pipe
    last, steps = list(generation.loop.steps.items())[-1]

    def config(expert: Any) -> Any:
        names = {module: re.escape(name) for name, module in expert.named_modules()}
        blocks = [names[block] for block in find_blocks(expert)]
        forecast = ["proj_out"] if span == "lite" else [blocks.pop()]
        return TaylorSeerCacheConfig(
            cache_interval=interval,
            disable_cache_before_step=warmup,
            max_order=order,
            disable_cache_after_step=steps - tail if expert is find_experts(pipe)[last] else None,
            taylor_factors_dtype=expert.dtype,  # its default, bfloat16, would cost a float32 model quality
            cache_identifiers=forecast,
            skip_predict_identifiers=["|".join(blocks)],
        )

    if span == "lite" and not all(hasattr(expert, "proj_out") for expert in find_experts(pipe).values()):
        raise ValueError("its lite mode needs a proj_out layer")
    _enable(generation, config)


def _seacache(generation: Generation, *, threshold: float, max_consecutive: int) -> None:
    """SeaCache needs the step and the latents, which few of diffusers' pipelines pass, so they are passed here."""
    from diffusers import SeaCacheConfig

    config = SeaCacheConfig(threshold, max_consecutive_cached=max_consecutive, raw_vision_callback=_latents)
    experts = _enable(generation, lambda _: config)

    def with_step(context: Callable[..., Any], name: str, **given: Any) -> Any:
        scheduler = generation.pipe.scheduler
        step = scheduler.step_index or scheduler.begin_index or 0
        where = {"step_index": step, "sigma": float(scheduler.sigmas[step])}
        return context(name, **where | {"num_inference_steps": len(scheduler.timesteps)} | given)

    for expert in experts:
        vars(expert)["cache_context"] = partial(with_step, expert.cache_context)


def _magcache(
    generation: Generation, *, ratios: list[list[float]], retention: float, threshold: float, max_skip: int
) -> None:
    """`retention` is the share of all steps that compute at the start. MagCache counts each expert's steps apart."""
    from diffusers import MagCacheConfig

    counts = {find_experts(generation.pipe)[name]: steps for name, steps in generation.loop.steps.items()}
    if not ratios:
        with ExitStack() as cleanup, redirect_stdout(io.StringIO()) as printed:
            calibrating = replace(generation, cleanup=cleanup)
            _enable(calibrating, lambda expert: MagCacheConfig(calibrate=True, num_inference_steps=counts[expert]))
            generate(generation.pipe, generation.call)
        # It only prints its ratios: one list for each guidance branch of each expert, in order.
        lists = [ast.literal_eval(line) for line in printed.getvalue().splitlines() if line.startswith("[1.0")]
        ratios += from_main(lists[:: max(len(lists) // len(counts), 1)])

    def config(expert: Any) -> Any:
        index = list(counts).index(expert)
        steps = counts[expert]
        share = 0 if index else min(1, retention * sum(counts.values()) / steps)
        return MagCacheConfig(threshold, max_skip, share, steps, ratios[index])

    _enable(generation, config)


def _broadcast(generation: Generation, *, interval: int) -> None:
    """Like FasterCache, it skips only self-attention, and mixes up guidance branches that are separate calls."""
    from diffusers import PyramidAttentionBroadcastConfig

    _enable(generation, lambda _: PyramidAttentionBroadcastConfig(interval, **_timestep_of(generation.pipe)))


def _fastercache(generation: Generation, *, interval: int) -> None:
    """Only its attention cache is used: its guidance cache needs both branches in one batch, unlike Wan and FLUX."""
    from diffusers import FasterCacheConfig

    options = {"is_guidance_distilled": True, **_timestep_of(generation.pipe)}
    _enable(generation, lambda _: FasterCacheConfig(interval, **options))


def _timestep_of(pipe: Any) -> dict[str, Any]:
    return {"current_timestep_callback": lambda: pipe.current_timestep}


def _latents(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Each sample as [channels, frames, height, width]."""
    latents = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
    if latents.ndim == 3:  # packed as tokens
        ids = kwargs.get("img_ids")
        tokens = latents.shape[1]
        height = math.isqrt(tokens) if ids is None else int(ids[..., 1].max()) + 1
        latents = latents.transpose(1, 2).unflatten(2, (height if tokens % height == 0 else 1, -1))
    channels = model.config.get("out_channels")  # without the conditioning of image-to-video
    return list(latents.unsqueeze(2) if latents.ndim == 4 else latents[:, :channels])


def _enable(generation: Generation, config: Callable[[Any], Any]) -> list[Any]:
    _isolate(generation)
    found = find_experts(generation.pipe)
    experts: list[Any] = [found[name] for name in generation.loop.steps] or list(found.values())  # those that run
    for expert in experts:
        expert.enable_cache(config(expert))
        generation.cleanup.callback(expert.disable_cache)
    return experts


def _isolate(generation: Generation) -> None:
    """Mute a peer's logging, and restore every attribute afterwards, since disabling a peer leaves some behind."""
    pipe = generation.pipe
    stack = generation.cleanup
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.WARNING)
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    modules = [module for part in parts for module in part.modules()]
    # cache-dit also reorders child modules, after which diffusers' caches take FLUX's blocks in the wrong order.
    for table in (vars(pipe), *map(vars, modules), *(module._modules for module in modules)):
        stack.callback(table.update, dict(table))
        stack.callback(table.clear)
