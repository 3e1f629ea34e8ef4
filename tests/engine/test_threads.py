"""Threads on one transformer, each with a scheduler of its own."""

import copy
import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import diffusers
import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from subjects.builders import generate, wan_t2v
from subjects.weights import noise
from tests.runs import cached_run, each_rule, run
from tests.support import RULES, Toy, blocks_run, sample

Euler = diffusers.FlowMatchEulerDiscreteScheduler


@pytest.fixture(autouse=True)
def _switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    yield
    sys.setswitchinterval(interval)


def in_threads(work, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def by_from_pipe(pipe, scheduler):
    return type(pipe).from_pipe(pipe, scheduler=scheduler)


def by_copy(pipe, scheduler):
    own = copy.copy(pipe)
    own.scheduler = scheduler
    return own


@each_rule
@pytest.mark.parametrize("share", [by_from_pipe, by_copy])
def test_pipelines_in_lockstep_each_equal_their_run_alone(share, config):
    """The last of them is not enabled, and computes in full."""
    pipe, call = wan_t2v()
    barrier = threading.Barrier(3, timeout=120)

    def wait(pipe, step, timestep, tensors):
        barrier.wait()
        return tensors

    changes = [{"latents": noise(1, 16, 2, 4, 4, seed=i), "guidance_scale": 1.0 + i} for i in range(3)]

    def work(i):
        own = share(pipe, type(pipe.scheduler).from_config(pipe.scheduler.config))
        if i < 2:
            enable_cache(own, config)
        return generate(own, call | changes[i] | {"callback_on_step_end": wait})

    alone = [*(cached_run(wan_t2v, config, **own) for own in changes[:2]), run(pipe, call | changes[2])]
    with blocks_run(pipe) as ran:
        outputs = in_threads(work, 3)
    assert all(torch.equal(output, own.output) for output, own in zip(outputs, alone, strict=True))
    assert len(ran) == sum(own.blocks for own in alone)
    assert type(pipe.transformer.blocks[1]) is type(wan_t2v()[0].transformer.blocks[1])


def alone(config, seed):
    model, scheduler = Toy(), Euler()
    cache = enable_cache(model, config, scheduler=scheduler)
    return sample(model, scheduler, x=noise(1, 5, 8, seed=seed)), cache.stats


@each_rule
@pytest.mark.parametrize("way", ["request", "enable", "enable after set_timesteps", "enable in the main thread"])
def test_loops_in_lockstep_each_equal_their_run_alone(way, config):
    model, schedulers, barrier = Toy(), [Euler() for _ in range(3)], threading.Barrier(3, timeout=120)
    cache = enable_cache(model, config)
    if way == "enable in the main thread":
        for scheduler in schedulers:
            enable_cache(model, config, scheduler=scheduler)
            scheduler.set_timesteps(12)

    @torch.no_grad()
    def loop(scheduler, x):
        for t in scheduler.timesteps:
            barrier.wait()
            x = scheduler.step(model(x, t), t, x).prev_sample
        return x, cache.stats

    def work(i):
        scheduler, x = schedulers[i], noise(1, 5, 8, seed=i)
        if way == "enable":
            enable_cache(model, config, scheduler=scheduler)
        if way != "enable in the main thread":
            scheduler.set_timesteps(12)
        if way == "enable after set_timesteps":
            enable_cache(model, config, scheduler=scheduler)
        if way != "request":
            return loop(scheduler, x)
        with cache.request(scheduler=scheduler):
            return loop(scheduler, x)

    for seed, (output, stats) in enumerate(in_threads(work, 3)):
        expected, expected_stats = alone(config, seed)
        assert torch.equal(output, expected)
        assert stats == expected_stats
        assert stats.blocks_run < stats.blocks_total


@each_rule
@torch.no_grad()
def test_a_thread_with_no_request_computes_in_full_and_disturbs_no_other(config):
    model, scheduler = Toy(), Euler()
    cache = enable_cache(model, config, scheduler=scheduler)
    scheduler.set_timesteps(12)
    x, stray = noise(1, 5, 8), (noise(1, 5, 8, seed=5), torch.tensor(3.0))
    for t in scheduler.timesteps:
        (output,) = in_threads(torch.no_grad()(lambda _: model(*stray)), 1)
        assert torch.equal(output, Toy()(*stray))
        x = scheduler.step(model(x, t), t, x).prev_sample
    expected, stats = alone(config, 0)
    assert torch.equal(x, expected)
    assert cache.stats == stats


class Aborted(Exception):
    pass


class Service:
    """A pipeline that is no diffusers class."""

    def __init__(self, transformer):
        self.transformer, self.scheduler = transformer, Euler()

    @torch.no_grad()
    def __call__(self, steps, shape, branches, abort_at=None, mark=None):
        self.scheduler.set_timesteps(steps)
        x = noise(*shape)
        for step, t in enumerate(self.scheduler.timesteps):
            if mark:
                mark(step)
            output = sum(self.transformer(x + branch, t) for branch in range(branches)) / branches
            if step == abort_at:
                raise Aborted
            x = self.scheduler.step(output, t, x).prev_sample
        return x


SETTINGS = [
    *RULES.values(),
    DBCacheConfig(threshold=0.3, warmup=1, forecast="taylor", bn=1),
    DBCacheConfig(mask="fast", mask_policy="static", warmup=1),
    DBCacheConfig(enabled=False),
]


def serve(model, cache, way, config, **call):
    service = Service(model)
    if way == "pipeline":
        own = enable_cache(service, config)
        return service(**call), own.stats
    clock = {"steps": call["steps"]} if way == "steps" else {"scheduler": service.scheduler}
    changes = {name: getattr(config, name) for name in config.model_fields_set}
    with cache.override(**changes), cache.request(**clock):
        return service(**call, mark=cache.step if way == "steps" else None), cache.stats


def memory():
    gc.collect()
    objects = gc.get_objects()
    return len(objects), sum(obj.nbytes for obj in objects if type(obj) is torch.Tensor)


def test_a_thousand_mixed_requests_each_equal_their_run_alone_and_memory_stays_flat():
    rng = random.Random(0)
    kinds = [
        {"way": way, "config": config, "steps": rng.choice([8, 9, 10]), "branches": rng.choice([1, 1, 2])}
        | {"shape": (rng.choice([1, 2]), rng.choice([3, 5]), 8)}
        for way in ("pipeline", "steps", "scheduler")
        for config in 2 * SETTINGS
    ]
    expected = []
    for kind in kinds:
        fresh = Toy()
        expected.append(serve(fresh, enable_cache(fresh, DBCacheConfig()), **kind))
    assert sum(stats.blocks_run < stats.blocks_total for _, stats in expected) > len(kinds) / 2

    model = Toy()
    cache = enable_cache(model, DBCacheConfig())

    def request(number):
        own = random.Random(number)
        index, abort_at = own.randrange(len(kinds)), own.randrange(40)
        with suppress(Aborted):
            output, stats = serve(model, cache, **kinds[index], abort_at=abort_at)
            assert torch.equal(output, expected[index][0])
            assert stats == expected[index][1]
            return True
        return False

    completed, readings = 0, []
    with ThreadPoolExecutor(4) as pool:
        for start in range(0, 1000, 250):
            completed += sum(pool.map(request, range(start, start + 250)))
            readings.append(memory())
    assert 700 < completed < 850
    objects, tensor_bytes = zip(*readings, strict=True)
    assert max(tensor_bytes) == tensor_bytes[0]
    assert objects[-1] - objects[0] < 250  # one object kept for each request would be 750
    assert type(model.blocks[1]) is type(Toy().blocks[1])
