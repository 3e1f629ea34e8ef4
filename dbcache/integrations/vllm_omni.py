"""The plugin for vLLM-Omni, which finds it through its entry point. See docs/vllm-omni.md.

vLLM-Omni loads it in every process, so it imports the diffusion stack only once the cache is asked for.
"""

import dataclasses
import functools
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import dbcache
from dbcache import DBCacheConfig
from dbcache.config.keys import PEER_NAMES
from dbcache.integrations import common

TESTED = ("0.30.0",)
BACKEND = "dbcache"
PRESETS = ("slow", "medium", "fast", "ultra")
LOW_NOISE = {"warmup": 2, "max_cached": 20}  # what vLLM-Omni fixes for Wan2.2's second expert

_GO_WITHOUT = "run without --cache-backend dbcache and the DBCACHE_ variables"
_STACK = "vllm_omni.diffusion."
_CONFIG = _STACK + "data:OmniDiffusionConfig"
_RUNNER_MODULE = _STACK + "worker.diffusion_model_runner"
_RUNNER = _RUNNER_MODULE + ":DiffusionModelRunner"
_INTERNALS = (
    _CONFIG + ".__post_init__",
    _CONFIG + ".step_execution",
    _CONFIG + ".streaming_output",
    _RUNNER + ".load_model",
    _RUNNER_MODULE + ":get_cache_backend",
    _STACK + "cache.cachedit.backend:CUSTOM_DIT_ENABLERS",
    _STACK + "cache.cachedit.model_specific:_split_wan22_inference_steps",
    _STACK + "cache.cachedit.model_specific:enable_cache_for_wan22",
    _STACK + "distributed.parallel_state:get_cfg_group",
    _STACK + "distributed.parallel_state:get_sp_group",
    _STACK + "forward_context:ForwardContext.sp_original_seq_len",
    _STACK + "forward_context:ForwardContext.sp_padding_size",
    _STACK + "forward_context:get_forward_context",
    _STACK + "models.interface:SupportsRequestScopedCacheDiT",
    _STACK + "registry:_NO_CACHE_ACCELERATION",
    _STACK + "worker.request_batch:DiffusionRequestBatch.is_dummy_run",
    "vllm.distributed:get_tp_group",
    "cache_dit:steps_mask",
)

logger = logging.getLogger("vllm.dbcache")  # vLLM prints the loggers below its own


def register() -> None:
    """The entry point. It may be called any number of times."""
    if common.own_variables() and common.own_config().enabled:
        common.require_internals("vllm-omni", TESTED, _INTERNALS)
    try:
        _wrap(_CONFIG, "__post_init__", _finish_config)
        if _RUNNER_MODULE in sys.modules:  # a worker, whose config was made in another process
            _hook_runner()
    except (ImportError, AttributeError) as error:
        logger.warning("--cache-backend dbcache is not available (%s). It was tested with vllm-omni %s", error, *TESTED)


def read_settings(cache_config: Any) -> DBCacheConfig:
    """The DBCACHE_ variables over `--cache-config`, whose defaults are ours too."""
    given = dict(vars(cache_config))
    extra, defaults = given.pop("_extra_params"), vars(type(cache_config)())
    changed = {name: value for name, value in given.items() if value != defaults[name]}
    return common.lay_over(DBCacheConfig.model_validate(changed | extra), common.own_config())


def fit_to_experts(config: DBCacheConfig, steps: Sequence[int]) -> dict[str, Any]:
    """The changes that make the threshold rule vLLM-Omni's, for experts that run these numbers of steps."""
    if config.skips_steps:
        return {}
    changes: dict[str, Any] = {}
    if config.mask in PRESETS:
        mask = _preset_mask(config.mask, steps[0])
        changes["mask"] = mask and mask + "1" * sum(steps[1:])
    if len(steps) > 1:
        secondary = changes["secondary"] = LOW_NOISE | dict(config.secondary or {})
        if (preset := secondary.get("mask", config.mask)) in PRESETS:
            mask = secondary["mask"] = _preset_mask(preset, steps[1])
            if mask and "0" in mask:
                secondary["warmup"] = min(secondary["warmup"], mask.index("0"))
    return changes


def tokens_of_rank(tokens: int, padding: int, rank: int, ranks: int) -> int:
    """How many of a rank's tokens are real. The padding is at the end, and may fill more than one shard."""
    shard = (tokens + padding) // ranks
    return min(max(tokens - rank * shard, 0), shard)


def _preset_mask(preset: str, steps: int) -> str | None:
    if steps < 8 and steps not in (4, 6):
        return None  # cache-dit has no preset this short, and vLLM-Omni goes without
    return "".join(map(str, _find("cache_dit:steps_mask")(mask_policy=preset, total_steps=steps)))


def _hook_runner() -> None:
    _wrap(_RUNNER, "load_model", _load_model)
    _wrap(_RUNNER_MODULE, "get_cache_backend", _get_cache_backend)


def _finish_config(finish: Callable[..., None], stack_config: Any, *args: Any, **kwargs: Any) -> None:
    given = stack_config.cache_config
    finish(stack_config, *args, **kwargs)
    if _settings_if_asked(stack_config) is None:  # asked here, so that an error comes before any worker starts
        return
    # Once the stack has filled in its defaults, a key that was given at its default value no longer shows.
    if stack_config.cache_backend == "cache_dit" or (isinstance(given, dict) and given.keys() & PEER_NAMES):
        stack_config.cache_config._extra_params["cache_type"] = "DBCache"


def _get_cache_backend(get: Callable[..., Any], name: str | None, *args: Any, **kwargs: Any) -> Any:
    """The runner is given no backend: one would hear of a request's start, but not of its end or its settings."""
    return None if name == BACKEND else get(name, *args, **kwargs)


def _load_model(load: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    config = _settings_if_asked(runner.od_config)
    if config is None:
        load(runner, *args, **kwargs)
        return
    asked = vars(runner).setdefault("_backend_asked_for", runner.od_config.cache_backend)  # a runner may load again
    runner.od_config.cache_backend = BACKEND  # the stack's own checks must know that a cache is on
    load(runner, *args, **kwargs)
    if runner.pipeline is not None:
        _refuse_pipeline(runner.pipeline, runner.od_config)
        runner.pipeline.forward = _CachedForward(runner.pipeline, config, for_cache_dit=asked == "cache_dit")


def _settings_if_asked(stack_config: Any) -> DBCacheConfig | None:
    backend = getattr(stack_config, "cache_backend", None) or "none"
    if backend != BACKEND and not common.own_variables():
        return None
    if backend != BACKEND and not common.own_config().enabled:
        logger.info("dbcache steps aside, because its settings switch it off")
        return None
    common.require_internals("vllm-omni", TESTED, _INTERNALS)
    parallel = stack_config.parallel_config
    refused = {
        f"--cache-backend {backend}": backend not in (BACKEND, "cache_dit", "none"),
        "step execution or streaming output": stack_config.step_execution or stack_config.streaming_output,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
    }
    for what, is_on in refused.items():
        if is_on:
            raise ValueError(f"dbcache cannot run with {what}. Drop that, or {_GO_WITHOUT}")
    _hook_runner()
    return read_settings(stack_config.cache_config)


def _refuse_pipeline(pipeline: Any, stack_config: Any) -> None:
    enabler = _find(_STACK + "cache.cachedit.backend:CUSTOM_DIT_ENABLERS").get(type(pipeline).__name__)
    wan = _find(_STACK + "cache.cachedit.model_specific:enable_cache_for_wan22")
    adapter = getattr(getattr(pipeline, "transformer", None), "_cache_dit_adapter_config", None)
    refused = {
        "takes no cache": stack_config.model_class_name in _find(_STACK + "registry:_NO_CACHE_ACCELERATION"),
        "owns its cache": isinstance(pipeline, _find(_STACK + "models.interface:SupportsRequestScopedCacheDiT")),
        "needs cache code of its own": enabler not in (None, wan) or getattr(adapter, "cached_adapter_cls", None),
        "has a loop of its own": getattr(pipeline, "is_dmd", False) or not hasattr(pipeline, "scheduler"),
        "has no transformer": not _experts(pipeline),
    }
    for why, holds in refused.items():
        if holds:
            raise ValueError(f"dbcache cannot serve {type(pipeline).__name__}, which {why}: {_GO_WITHOUT}")


class _CachedForward:
    """Stands in for a pipeline's `forward`, which runs one batch of requests."""

    def __init__(self, pipeline: Any, config: DBCacheConfig, *, for_cache_dit: bool) -> None:
        self._pipeline, self._forward, self._config = pipeline, pipeline.forward, config
        self._two_experts = len(_experts(pipeline)) > 1
        self._for_cache_dit = for_cache_dit and self._two_experts  # with one expert, its clock is ours
        self._service = common.Service(self._log)
        self._cache = self._enable(config)
        if self._two_experts:
            self._diffuse = getattr(pipeline, "diffuse", self._forward)
            if not {"timesteps", "boundary_timestep"} <= set(inspect.signature(self._diffuse).parameters):
                raise ValueError(f"dbcache cannot tell where {type(pipeline).__name__} changes experts: {_GO_WITHOUT}")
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
        config = common.lay_over(self._config, DBCacheConfig.model_validate(asked[0]))
        self._enable(config)
        params = batch.sampling_params_list[0]
        steps, self._guidance = params.num_inference_steps, params.guidance_scale_provided and params.guidance_scale
        if self._for_cache_dit and steps and _suits_cache_dit(config) and not self._service.calibrates:
            return self._generate_on_cache_dits_clock(batch, steps)
        noise = [(generator, generator.get_state()) for generator in _generators(batch)]

        def generate() -> Any:
            for generator, state in noise:  # calibration runs a request several times
                generator.set_state(state)
            return self._generate(batch)

        return self._service.run(self._cache, generate)

    def _generate(self, batch: Any) -> Any:
        if self._two_experts:
            with _replaced(self._pipeline, "diffuse", self._diffuse_with_experts):
                return self._forward(batch)
        params, before = batch.sampling_params_list[0], self._cache.stats
        steps = len(params.sigmas) if params.sigmas else params.num_inference_steps
        with self._request([steps] if steps else [], None):
            outputs = self._forward(batch)
        if self._cache.stats is before and steps != 1 and not self._service.calibrates:
            raise RuntimeError(f"{type(self._pipeline).__name__} ran a loop that dbcache cannot see: {_GO_WITHOUT}")
        return outputs

    def _diffuse_with_experts(self, *args: Any, **kwargs: Any) -> Any:
        """Only here are the request's own solver, shift and boundary all known."""
        given = inspect.signature(self._diffuse).bind(*args, **kwargs).arguments
        timesteps, boundary = given["timesteps"], given.get("boundary_timestep")
        low_noise = 0 if boundary is None else int((timesteps < boundary).sum())
        with self._request([len(timesteps) - low_noise, low_noise], boundary):
            return self._diffuse(*args, **kwargs)

    def _generate_on_cache_dits_clock(self, batch: Any, steps: int) -> Any:
        """The stack's count of each expert's steps is often short, and cache-dit starts over when one runs out.

        Settings were tuned on that, so the same picture needs the same restarts.
        """
        counts = _find(_STACK + "cache.cachedit.model_specific:_split_wan22_inference_steps")(self._pipeline, steps)
        predict, experts = self._pipeline.predict_noise, _experts(self._pipeline)
        clocks = {model: self._count_calls(count) for model, count in zip(experts, counts, strict=True)}
        skipped: list[bool] = []

        def predict_noise(current_model: Any, **kwargs: Any) -> Any:
            if current_model is experts[1]:
                clocks[experts[0]].close()
            next(clocks[current_model])
            noise = predict(current_model=current_model, **kwargs)
            skipped.append(self._cache.stats.decisions[-1].skipped)
            return noise

        with (
            closing(clocks[experts[0]]),
            closing(clocks[experts[1]]),
            _replaced(self._pipeline, "predict_noise", predict_noise),
        ):
            outputs = self._forward(batch)
        self._log(f"dbcache: {steps} steps, {sum(skipped)} of {len(skipped)} calls skipped, as cache-dit would")
        return outputs

    def _count_calls(self, steps: int) -> Generator[None, None, None]:
        """Advance before each call of an expert. cache-dit takes two calls for a step, and starts over a call late."""
        config = self._cache.config
        mask = config.mask and _preset_mask(config.mask, steps)
        with self._cache.override(mask=mask and mask + "00", secondary=LOW_NOISE | dict(config.secondary or {})):
            while True:
                with self._cache.request(steps + 2):  # never finished, so never warned of as a whole request is
                    for step in range(steps + 1):
                        self._cache.step(step)
                        yield
                        if step < steps:
                            yield

    @contextmanager
    def _request(self, steps: Sequence[int], boundary: float | None) -> Iterator[None]:
        guidance = self._guidance or _groups()[2].size() > 1  # other branches run on other ranks
        with (
            self._cache.override(**(fit_to_experts(self._cache.config, steps) if steps else {})),
            self._cache.request(scheduler=lambda: self._pipeline.scheduler, boundary=boundary, guidance=guidance),
        ):
            yield

    def _enable(self, config: DBCacheConfig) -> "dbcache.Cache":
        experts = _experts(self._pipeline)
        adapter = getattr(experts[0], "_cache_dit_adapter_config", None)
        lists = list(adapter.block_forward_patterns) if adapter else None
        tokens, weights, branches = _groups()
        follows = config.payback and branches.rank() > 0  # the first branch decides for all, as on one rank
        together = config.skips_steps or config.payback or self._service.calibrates or self._for_cache_dit
        self._cache = dbcache.enable_cache(
            experts,
            config,
            blocks=lists,
            each_list=lists is not None,
            group=[tokens, weights, branches] if together else [tokens, weights],  # else each branch decides alone
            valid_tokens=(lambda: 0) if follows else _valid_tokens,
        )
        return self._cache

    def _log(self, line: str) -> None:
        if not any(group.rank() for group in _groups()):
            logger.info("%s", line)


def _suits_cache_dit(config: DBCacheConfig) -> bool:
    plain_rule = config.enabled and not config.skips_steps and not config.payback
    return plain_rule and config.mask in (None, *PRESETS) and not config.secondary_has_mask


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _experts(pipeline: Any) -> list[Any]:
    models = (getattr(pipeline, name, None) for name in ("transformer", "transformer_2"))
    return [model for model in models if model is not None]


def _generators(batch: Any) -> Iterator[Any]:
    for params in batch.sampling_params_list:
        yield from params.generator if isinstance(params.generator, list) else filter(None, [params.generator])


def _groups() -> list[Any]:
    """The ranks that split the tokens, the weights, and the guidance branches. The cache finds HSDP's itself."""
    state = _STACK + "distributed.parallel_state:"
    names = (state + "get_sp_group", "vllm.distributed:get_tp_group", state + "get_cfg_group")
    return [_find(name)().device_group for name in names]


def _valid_tokens() -> int:
    context = _find(_STACK + "forward_context:get_forward_context")()
    if not context.sp_padding_size:
        return sys.maxsize
    tokens = _groups()[0]
    return tokens_of_rank(context.sp_original_seq_len, context.sp_padding_size, tokens.rank(), tokens.size())


_find = functools.cache(pkgutil.resolve_name)


def _wrap(owner_name: str, name: str, around: Callable[..., Any]) -> None:
    """Have `around(original, ...)` called in place of a function, however often this is asked."""
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, name)
    if getattr(original, "_dbcache", False):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["_dbcache"] = True
    setattr(owner, name, wrapper)
