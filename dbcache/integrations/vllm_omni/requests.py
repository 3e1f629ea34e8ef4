"""Running a worker's requests under the cache."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dbcache
from dbcache import DBCacheConfig
from dbcache.integrations import common
from dbcache.integrations.common import experts_of, replaced
from dbcache.integrations.vllm_omni import pipelines
from dbcache.integrations.vllm_omni.settings import BACKEND, GO_WITHOUT, STACK, find, fit_to_experts, logger


class CachedForward:
    """Stands in for a pipeline's `forward`, which runs one batch of requests."""

    def __init__(self, pipeline: Any, config: DBCacheConfig, *, for_cache_dit: bool) -> None:
        self._pipeline, self._forward, self._config = pipeline, pipeline.forward, config
        self._two_experts = len(experts_of(pipeline)) > 1
        self._for_cache_dit = for_cache_dit  # under which the guidance branches' ranks decide together
        self._service = common.Service(self._log)
        self._cache = self._enable(config)
        if self._two_experts:
            self._diffuse = getattr(pipeline, "diffuse", self._forward)
            if not {"timesteps", "boundary_timestep"} <= set(inspect.signature(self._diffuse).parameters):
                raise ValueError(f"dbcache cannot tell where {type(pipeline).__name__} changes experts: {GO_WITHOUT}")
        self._guidance: float = 0  # the scale that the present request gave
        self._service.announce(config)

    def __call__(self, batch: Any) -> Any:
        if batch.is_dummy_run():
            with self._cache.override(enabled=False), self._request([], None):
                return self._forward(batch)
        asked = [(params.extra_args or {}).get(BACKEND) or {} for params in batch.sampling_params_list]
        if any(settings != asked[0] for settings in asked):
            return [output for one in batch.requests for output in self(dataclasses.replace(batch, requests=[one]))]
        if asked[0].get("profile") is not None:  # a client must not name files on the server
            raise ValueError("dbcache: a request cannot give a profile. Set DBCACHE_PROFILE on the server")
        config = self._config.overridden(DBCacheConfig.model_validate(asked[0]))
        self._enable(config)
        params = batch.sampling_params_list[0]
        self._guidance = params.guidance_scale_provided and params.guidance_scale
        generators = common.generators_in(each.generator for each in batch.sampling_params_list)
        return self._service.run(self._cache, lambda: self._generate(batch), generators)

    def _generate(self, batch: Any) -> Any:
        if self._two_experts:
            with replaced(self._pipeline, "diffuse", self._diffuse_with_experts):
                return self._forward(batch)
        params, before = batch.sampling_params_list[0], self._cache.stats
        steps = len(params.sigmas) if params.sigmas else params.num_inference_steps
        with self._request([steps] if steps else [], None):
            outputs = self._forward(batch)
        is_one_step = steps == 1 or _ran_one_step(self._pipeline.scheduler)
        if self._cache.stats is before and not (is_one_step or self._service.calibrates):
            raise RuntimeError(f"{type(self._pipeline).__name__} ran a loop that dbcache cannot see: {GO_WITHOUT}")
        return outputs

    def _diffuse_with_experts(self, *args: Any, **kwargs: Any) -> Any:
        """Only here are the request's own solver, shift and boundary all known."""
        given = inspect.signature(self._diffuse).bind(*args, **kwargs).arguments
        timesteps, boundary = given["timesteps"], given.get("boundary_timestep")
        low_noise = 0 if boundary is None else int((timesteps < boundary).sum())
        with self._request([len(timesteps) - low_noise, low_noise], boundary):
            return self._diffuse(*args, **kwargs)

    @contextmanager
    def _request(self, steps: Sequence[int], boundary: float | None) -> Iterator[None]:
        guidance = self._guidance or _groups()[2].size() > 1  # other branches run on other ranks
        with (
            self._cache.override(**(fit_to_experts(self._cache.config, steps) if steps else {})),
            self._cache.request(scheduler=lambda: self._pipeline.scheduler, boundary=boundary, guidance=guidance),
        ):
            yield

    def _enable(self, config: DBCacheConfig) -> "dbcache.Cache":
        experts = experts_of(self._pipeline)
        adapter = getattr(experts[0], "_cache_dit_adapter_config", None)
        lists = list(adapter.block_forward_patterns) if adapter else None
        tokens, weights, branches = _groups()
        if not config.skips_steps and (why := pipelines.why_no_blocks(type(self._pipeline).__name__)):
            raise ValueError(f"dbcache: the threshold rule cannot serve {why}. Give a speedup in its place")
        self._cache = dbcache.enable_cache(
            experts,
            config,
            blocks=lists,
            each_list=lists is not None,
            group=[tokens, weights, branches] if self._for_cache_dit else [tokens, weights],
            guidance_group=branches,
            valid_tokens=_valid_tokens,
        )
        return self._cache

    def _log(self, line: str) -> None:
        if not any(group.rank() for group in _groups()):
            logger.info("%s", line)


def _ran_one_step(scheduler: Any) -> bool:
    """Image-to-image runs fewer steps than were asked for."""
    timesteps = getattr(scheduler, "timesteps", None)
    return timesteps is not None and len(timesteps) - (getattr(scheduler, "begin_index", None) or 0) == 1


def _groups() -> list[Any]:
    """The ranks that split the tokens, the weights, and the guidance branches. The cache finds HSDP's itself."""
    state = STACK + "distributed.parallel_state:"
    names = (state + "get_sp_group", "vllm.distributed:get_tp_group", state + "get_cfg_group")
    return [find(name)().device_group for name in names]


def _valid_tokens() -> int:
    context = find(STACK + "forward_context:get_forward_context")()
    if not context.sp_padding_size:
        return sys.maxsize
    tokens = _groups()[0]
    return common.tokens_of_rank(context.sp_original_seq_len, context.sp_padding_size, tokens.rank(), tokens.size())
