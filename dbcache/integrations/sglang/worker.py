"""Running SGLang's denoising loops with the cache, in a worker process."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import dbcache
from dbcache.config import DBCacheConfig
from dbcache.integrations import common
from dbcache.integrations.service import Service
from dbcache.integrations.sglang import replay, stages
from dbcache.integrations.sglang.loops import Loop, LoopCall
from dbcache.integrations.sglang.settings import Wish, request_config, wish_of
from dbcache.integrations.sglang.stages import as_denoising_stage, find, is_warmup, log, marked_as_cached
from dbcache.integrations.sglang.table import Row, row_of


class Announced(NamedTuple):
    """What a stage has said of the loop that it is about to run."""

    stage: Any
    batch: Any
    steps: int | tuple[int, int]  # of the loop, or of each of its experts


class Worker:
    def __init__(self, own: DBCacheConfig, service: Service) -> None:
        self.loops_seen = 0
        self._own = own
        self._service = service
        self._hooked: set[str] = set()
        self._decoders: dict[Any, list[Any]] = {}  # for each stage, those that make pictures of its result
        self._announced: Announced | None = None

    def serves(self, stage: Any) -> bool:
        return row_of(type(stage)) is not None

    def hook(self, stage: Any, later_stages: list[Any]) -> None:
        """Only the loops of the loaded pipeline are hooked, so that a change in another's stops no server."""
        row = _row(stage)
        self._decoders[stage] = [] if any(map(self.serves, later_stages)) else later_stages
        stages.require([*row.functions, *row.also_used])
        for function in {*row.functions} - self._hooked:
            path, _, name = function.replace(":", ".").rpartition(".")
            owner = find(path)
            setattr(owner, name, self._with_cache(getattr(owner, name), row))
            self._hooked.add(function)
        if row.mounts_cache_dit:
            stage._maybe_enable_cache_dit = functools.partial(self.note_steps, stage)

    def check(self, stage: Any, config: DBCacheConfig) -> None:
        """Settings that the stage's models cannot take must stop the start, and not fail a request."""
        if target := _row(stage).target(stage):
            dbcache.enable_cache(target, config, each_list=_decides_for_each_list(target))
            dbcache.disable_cache(target)

    def note_steps(self, stage: Any, steps: int | tuple[int, int], batch: Any = None) -> None:
        self._announced = None if batch is None else Announced(stage, batch, steps)

    def forget_steps(self) -> None:
        self._announced = None

    def _with_cache(self, function: Callable[..., Any], row: Row) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def with_cache(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            return self._run(row, bound.arguments, lambda: function(*bound.args, **bound.kwargs))

        return with_cache

    def _run(self, row: Row, arguments: dict[str, Any], run_loop: Callable[[], Any]) -> Any:
        self.loops_seen += 1
        stage, batch, steps = self._whose_loop(arguments)
        denoiser = as_denoising_stage(stage)
        with marked_as_cached(denoiser):  # under its switch, SGLang puts compiling off until then
            for model in common.experts_of(denoiser):
                denoiser._maybe_torch_compile(model)

        def run_uncached() -> Any:
            dbcache.disable_cache(row.target(stage))
            return run_loop()

        # A warm-up is cached only so that the compiler meets the paths that requests will take.
        if is_warmup(batch) and not stage.server_args.enable_torch_compile:
            return run_uncached()
        calibrating = self._service.calibrates and not is_warmup(batch)
        wish = wish_of(denoiser, batch)
        if wish is Wish.NO_CACHE and not calibrating:
            _report(batch, log().info, "off for this request")
            return run_uncached()
        _refuse_other_caches(batch)

        own = DBCacheConfig(audit=self._own.audit) if wish is Wish.SGLANGS_MASK else self._own
        config = request_config(own, denoiser, batch, steps)
        skips_blocks = not (config.skips_steps or calibrating)
        name = type(stage).__name__
        if skips_blocks and wish is Wish.CACHE and not denoiser._cache_dit_requested_for_batch(batch):
            why = f"{name} allows it no cache of blocks. Use speedup"
            _report(batch, log().warning, f"this request ran UNCACHED, since {why}")
            return run_uncached()
        call = LoopCall(stage, batch, arguments, skips_blocks)
        loop = row.reader(call)
        if loop.computes_every_step and not skips_blocks:
            _report(batch, log().info, f"{name} computes every step, since {loop.computes_every_step}")
            return run_uncached()
        return self._run_cached(call, loop, config, run_loop)

    def _run_cached(self, call: LoopCall, loop: Loop, config: DBCacheConfig, run_loop: Callable[[], Any]) -> Any:
        denoiser = as_denoising_stage(call.stage)
        cache = _enable(loop, denoiser, config)
        rewind = replay.rewinder(loop) if self._service.may_replay(cache) else None

        def generate() -> Any:
            if rewind is not None:
                rewind()
            with ExitStack() as stack:
                for patch in loop.patches:
                    stack.enter_context(common.replaced(*patch))
                if call.skips_blocks:
                    stack.enter_context(marked_as_cached(denoiser))
                    stack.enter_context(stages.whole_block_outputs(denoiser.transformer))
                if loop.request is not None:
                    stack.enter_context(cache.request(**loop.request))
                return run_loop()

        if is_warmup(call.batch):
            with cache.override(audit=0):
                return generate()
        pictures = functools.partial(replay.pictures, call, loop, self._decoders.get(call.stage, []))
        return self._service.run(cache, generate, pictures=pictures)

    def _whose_loop(self, arguments: dict[str, Any]) -> Announced:
        """A loop that is a plain function has neither the stage nor the batch among its arguments."""
        announced = self._announced
        if "self" not in arguments:
            assert announced is not None
            return announced
        batch = arguments["reqs"][0] if "reqs" in arguments else arguments["batch"]
        return Announced(arguments["self"], batch, batch.num_inference_steps if announced is None else announced.steps)


def _row(stage: Any) -> Row:
    row = row_of(type(stage))
    assert row is not None
    return row


def _report(batch: Any, write: Callable[[str], None], text: str) -> None:
    if not is_warmup(batch):
        write(f"dbcache: {text}")


def _refuse_other_caches(batch: Any) -> None:
    for other in ("enable_teacache", "enable_spectrum"):
        if getattr(batch, other):
            raise ValueError(f"dbcache: two caches cannot work together. Remove {other}, or set enable_cache_dit=false")


def _enable(loop: Loop, denoiser: Any, config: DBCacheConfig) -> "dbcache.Cache":
    if loop.request is None:  # each rank runs all of a pipeline of diffusers
        return dbcache.enable_cache(loop.target, config)
    groups = [stages.process_group("sp"), stages.process_group("tp")]
    branches = stages.process_group("cfg")
    is_joint = denoiser._cache_dit_joint_cfg_decision()  # one call holds the branches of all ranks
    return dbcache.enable_cache(
        loop.target,
        config,
        each_list=_decides_for_each_list(loop.target),
        group=[*groups, branches] if is_joint else groups,
        guidance_group=None if is_joint else branches,
        valid_tokens=loop.valid_tokens,
    )


def _decides_for_each_list(target: Any) -> bool:
    """Whether each list of blocks has a probe of its own, as cache-dit's registry has it."""
    return isinstance(target, list) and type(target[0]).__name__ != "FluxTransformer2DModel"
