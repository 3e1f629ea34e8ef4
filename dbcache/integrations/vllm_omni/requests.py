"""Running a worker's whole requests under the cache."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import dbcache
from dbcache import DBCacheConfig
from dbcache.engine.entry import Entry
from dbcache.integrations import common
from dbcache.integrations.service import Service
from dbcache.integrations.vllm_omni import pipelines, ranks
from dbcache.integrations.vllm_omni.loops import LoopCall, LoopFacts
from dbcache.integrations.vllm_omni.pictures import PictureReader
from dbcache.integrations.vllm_omni.settings import (
    GO_WITHOUT,
    STACK,
    changed_settings,
    find,
    fit_to_experts,
    guidance_of,
    settings_of_request,
)

_NO_DENOISING = Entry(view=lambda arguments: None)


class CachedForward:
    """Stands in for a pipeline's `forward`, which runs one batch of requests."""

    def __init__(self, runner: Any, row: pipelines.Row, config: DBCacheConfig, *, for_cache_dit: bool) -> None:
        """`for_cache_dit` says that the user asked for cache-dit, whose guidance branches' ranks decide together."""
        self._pipeline = runner.pipeline
        self._pictures = PictureReader(runner.od_config)
        self._row = row
        self._forward = runner.pipeline.forward
        self._config = config
        self._for_cache_dit = for_cache_dit
        self._loops_run = 0
        self._service = Service(ranks.log)
        self._cache = self._enable(config)
        if row.has_sessions and self._service.may_replay(self._cache):
            raise ValueError(
                f"calibration and the audit run a request several times, but {type(self._pipeline).__name__} would "
                "take each run for the next one of its session. Unset DBCACHE_CALIBRATE, and set audit to 0"
            )
        self._service.announce(config)

    def __call__(self, batch: Any) -> Any:
        if batch.is_dummy_run():
            with self._cache.request(scheduler=list, entry=_NO_DENOISING):
                return self._forward(batch)
        config, *others = (self._settings_of(params) for params in batch.sampling_params_list)
        if any(other != config for other in others):
            return [output for one in batch.requests for output in self(dataclasses.replace(batch, requests=[one]))]
        self._cache = self._enable(config)
        pictures = functools.partial(self._pictures.read, batch.sampling_params_list[0])
        return self._service.run(self._cache, lambda: self._generate(batch), pictures=pictures)

    def _settings_of(self, params: Any) -> DBCacheConfig:
        server = self._config
        if params.quality == "high" and hasattr(self._pipeline, "_quality_policy"):
            server = _high_quality_of_minimax_h3().replace(enabled=server.enabled, audit=server.audit)
        return settings_of_request(server, params)

    def _generate(self, batch: Any) -> Any:
        params = batch.sampling_params_list[0]
        with ExitStack() as stack:
            # Outside its loops, a pipeline may call the model for text, or to fill a K/V cache.
            stack.enter_context(self._cache.request(scheduler=list, entry=_NO_DENOISING))
            if hasattr(self._pipeline, "_cache_dit_runtime"):  # by which it would switch cache-dit on as well
                stack.enter_context(mock.patch.object(self._pipeline._cache_dit_runtime, "prepare", lambda spec: None))
            if self._row.functions == ("forward",):
                return self._run_loop(self._forward, params, batch)
            loops_before = self._loops_run
            for function in self._row.functions:
                owner, name = pipelines.place_of(function, self._pipeline)
                cached = functools.partial(self._run_loop, getattr(owner, name), params)
                stack.enter_context(mock.patch.object(owner, name, cached))
            outputs = self._forward(batch)
        if self._loops_run == loops_before and not self._row.answers_in_text:
            raise self._unseen_loop()
        return outputs

    def _run_loop(self, loop: Callable[..., Any], params: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._loops_run += 1
        given = inspect.signature(loop).bind(*args, **kwargs)
        given.apply_defaults()
        cache = self._cache
        before = cache.stats
        with self._row.loop(LoopCall(self._pipeline, given.arguments, cache.config)) as facts:
            if facts is None:
                return loop(*args, **kwargs)
            steps = facts.steps or _steps_asked_for(params)
            model = pipelines.models_of(self._row, self._pipeline)[0]
            scales = guidance_of(params, model) if facts.guidance is None else facts.guidance
            request = cache.request(
                scheduler=facts.scheduler,
                sigmas=facts.sigmas,
                entry=facts.entry,
                boundary=facts.boundary,
                guidance=scales or ranks.groups().branches.size() > 1,  # other branches then run on other ranks
            )
            with cache.override(**fit_to_experts(cache.config, steps) if steps else {}), request:
                result = loop(*args, **kwargs)
            if cache.stats is before and not (steps == (1,) or _ran_one_step(facts) or self._service.calibrates):
                raise self._unseen_loop()
        return result

    def _unseen_loop(self) -> RuntimeError:
        return RuntimeError(f"{type(self._pipeline).__name__} ran a loop that dbcache cannot see: {GO_WITHOUT}")

    def _enable(self, config: DBCacheConfig) -> "dbcache.Cache":
        row = self._row
        if config.enabled and not config.skips_steps and row.no_threshold_rule is not None:
            raise ValueError(
                f"dbcache: the threshold rule cannot serve {type(self._pipeline).__name__}, since it "
                f"{row.no_threshold_rule}. Give a speedup in its place"
            )
        models = pipelines.models_of(row, self._pipeline)
        blocks = pipelines.blocks_of(row, models[0])
        groups = ranks.groups()
        return dbcache.enable_cache(
            models,
            config,
            blocks=blocks,
            each_list=blocks is not None,
            group=list(groups) if self._for_cache_dit else [groups.tokens, groups.weights],
            guidance_group=groups.branches,
            valid_tokens=ranks.valid_tokens,
        )


def _high_quality_of_minimax_h3() -> DBCacheConfig:
    """The threshold rule that the stack runs for a request with `quality="high"`."""
    theirs = find(STACK + "models.minimax_h3.quality_policy:_high_quality_cache_config")()
    return common.as_cache_dit(DBCacheConfig.from_settings(changed_settings(theirs)))


def _steps_asked_for(params: Any) -> tuple[int, ...]:
    steps = len(params.sigmas) if params.sigmas else params.num_inference_steps
    return (steps,) if steps else ()


def _ran_one_step(facts: LoopFacts) -> bool:
    """Some loops run fewer steps than were asked for, as for image-to-image."""
    if facts.scheduler is None:
        return facts.sigmas is not None and len(facts.sigmas[0]) <= 2
    scheduler = facts.scheduler()
    timesteps = getattr(scheduler, "timesteps", None)
    return timesteps is not None and len(timesteps) - (getattr(scheduler, "begin_index", None) or 0) == 1
