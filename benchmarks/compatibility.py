"""Run everyday situations under each cache.

Each cell runs in a process of its own, on tiny real pipelines, with settings that make the cache skip whatever
it measures. Results are compared with those of the same cache, freshly enabled, so no quality is judged.
"""

import gc
import logging
import multiprocessing
import warnings
from contextlib import ExitStack
from functools import partial

import cache_dit
import diffusers
import torch

import dbcache
from benchmarks import situations
from benchmarks.pages import markdown
from benchmarks.situations import Fault
from dbcache.bench.methods import Generation
from dbcache.bench.peers import _seacache
from dbcache.bench.results import Work
from subjects import builders

PATIENCE = 600  # seconds for one cell
NO_MASKS = "-"


class DBCache:
    each_pipeline = True  # dbcache is enabled for each pipeline, and the others for each transformer

    def __init__(self, config=None):
        self.config = config

    def enable(self, pipe, guided=True, mask=None):
        if mask and self.config.speedup:
            raise Fault(NO_MASKS)
        dbcache.enable_cache(pipe, self.config.replace(mask=mask, mask_policy="static") if mask else self.config)

    def disable(self, pipe):
        dbcache.disable_cache(pipe)

    def reset(self, pipe, guided=True):
        """Switch the cache off, and on again with the next request's settings."""
        self.disable(pipe)
        self.enable(pipe, guided)


class CacheDit(DBCache):
    each_pipeline = False

    def enable(self, pipe, guided=True, mask=None):
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1,
            residual_diff_threshold=0.99,
            max_warmup_steps=2,
            max_continuous_cached_steps=2,
            enable_separate_cfg=guided,
            steps_computation_mask=mask and [int(digit) for digit in mask],
            steps_computation_policy="static" if mask else "dynamic",
        )
        cache_dit.enable_cache(pipe, cache_config=config)

    def disable(self, pipe):
        cache_dit.disable_cache(pipe)


class BuiltIn(DBCache):
    each_pipeline = False

    def enable(self, pipe, guided=True, mask=None):
        if mask:
            raise Fault(NO_MASKS)
        config = self.config()
        if isinstance(config, diffusers.SeaCacheConfig) and not isinstance(pipe, diffusers.WanPipeline):
            generation = Generation(pipe, {}, Work(per_step=[], steps={}, passes=0), ExitStack())
            _seacache(generation, threshold=config.threshold, max_consecutive=2)
        else:
            pipe.transformer.enable_cache(config)

    def disable(self, pipe):
        pipe.transformer.disable_cache()


METHODS = {
    "threshold rule": DBCache(dbcache.DBCacheConfig(threshold=1, warmup=2, max_consecutive=2)),
    "`speedup=`": DBCache(dbcache.DBCacheConfig(speedup=2)),
    "cache-dit": CacheDit(),
    "FirstBlockCache": BuiltIn(partial(diffusers.FirstBlockCacheConfig, threshold=10)),
    "TaylorSeer": BuiltIn(
        partial(
            diffusers.TaylorSeerCacheConfig,
            cache_interval=3,
            taylor_factors_dtype=torch.float32,
            cache_identifiers=[r".*blocks\.\d+\.attn\d?"],  # its default, widened to Wan's names
        )
    ),
    "SeaCache": BuiltIn(partial(diffusers.SeaCacheConfig, threshold=10)),
}


def attempt(situation, name, resets):
    torch.set_num_threads(1)  # remakes the thread pool, which does not survive a fork
    method = METHODS[name]
    try:
        situation(method, method.reset if resets else lambda *_, **__: None)
    except Fault as fault:
        return str(fault)
    except Exception as error:
        print(f"  {name}: {type(error).__name__}: {str(error)[:160]!r}", flush=True)
        return "raises"
    return "yes"


def cell(situation, name):
    def isolated(resets):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(attempt, (situation, name, resets)).get(PATIENCE)

    outcome = isolated(resets=False)
    if outcome not in ("yes", NO_MASKS) and isolated(resets=True) == "yes":
        return "reset"
    return outcome


def sections():
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    situations.plain(), builders.flux_controlnet()  # import once what every cell needs
    gc.freeze()  # or each cell's collector would copy the whole heap
    table = []
    for situation in situations.ALL:
        row = {"situation": situation.__doc__} | {name: cell(situation, name) for name in METHODS}
        print("compatibility:", " | ".join(row.values()), flush=True)
        table.append(row)
    differing = [row for row in table if any(row[name] not in ("yes", NO_MASKS) for name in METHODS)]
    return {"compatibility": markdown(differing)}
