"""Bare models in a loop of one's own: the clock, branches, and what blocks may do."""

import copy
import dataclasses
import gc
import weakref
from collections import namedtuple

import diffusers
import pytest
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch.overrides import TorchFunctionMode

from dbcache import DBCacheConfig, disable_cache, enable_cache
from subjects.weights import noise
from tests.support import (
    ALWAYS,
    Block,
    Euler,
    Toy,
    blocks_run,
    cached,
    each_rule,
    live_tensors,
    sample,
    timeline,
    warnings,
)

MASK = "110100100101"
STATIC = DBCacheConfig(mask=MASK, mask_policy="static")
PROBED = DBCacheConfig(threshold=0.3, warmup=1, max_consecutive=None)


@pytest.mark.parametrize("scheduler", [Euler, diffusers.DDIMScheduler, diffusers.DPMSolverMultistepScheduler])
def test_steps_and_requests_come_from_the_scheduler(scheduler):
    model, scheduler, cache = cached(STATIC, scheduler=scheduler)
    with blocks_run(model) as ran:
        first = sample(model, scheduler)
    assert timeline(cache.stats) == MASK
    assert len(ran) == 6 * 4 + 6
    assert torch.equal(sample(model, scheduler), first)


@pytest.mark.parametrize("scheduler", [Euler, diffusers.DDIMScheduler])
def test_a_loop_that_starts_midway_is_masked_over_the_steps_that_run(scheduler):
    model, scheduler, cache = cached(STATIC, scheduler=scheduler)
    sample(model, scheduler, steps=20, begin=8)
    assert timeline(cache.stats) == MASK


@pytest.mark.parametrize(
    ("make", "options", "unused"),
    [
        (diffusers.SCMScheduler, {"intermediate_timesteps": None}, 1),
        (lambda: diffusers.PNDMScheduler(skip_prk_steps=True), {}, 0),
    ],
    ids=["where the loop arrives", "a repeat"],
)
@torch.no_grad()
def test_a_scheduler_that_lists_one_more_timestep_than_was_asked_for(make, options, unused):
    model, scheduler, cache = cached(scheduler=make)
    scheduler.set_timesteps(12, **options)
    x = noise(1, 5, 8)
    for t in scheduler.timesteps[: 13 - unused]:
        x = scheduler.step(model(x, t), t, x).prev_sample
    assert cache.stats.steps == len(cache.stats.decisions) == 13 - unused
    assert cache.stats.completed


@torch.no_grad()
def test_a_loop_that_never_calls_step_is_followed_by_its_timesteps():
    model, scheduler, cache = cached(STATIC)
    scheduler.set_timesteps(12)
    x = noise(1, 5, 8)
    for t in scheduler.timesteps:
        x = x - 0.04 * (model(x, t.clone()) + model(-x, t.clone()))
    assert timeline(cache.stats, "0") == timeline(cache.stats, "1") == MASK


@each_rule
@torch.no_grad()
def test_calls_before_set_timesteps_and_after_the_last_step_compute_in_full(config):
    model, scheduler, cache = cached(config)
    x, t = noise(1, 5, 8), torch.tensor(500.0)
    plain = Toy()(x, t)
    assert all(torch.equal(model(x, t), plain) for _ in range(6))
    assert not cache.stats.decisions
    sample(model, scheduler)
    assert all(torch.equal(model(x, t), plain) for _ in range(6))
    assert len(cache.stats.decisions) == 12


@each_rule
@torch.no_grad()
def test_an_abandoned_loop_is_forgotten(config):
    model, scheduler, _ = cached(config)
    fresh = sample(model, scheduler)
    scheduler.set_timesteps(12)
    x = noise(1, 5, 8, seed=7)
    for t in scheduler.timesteps[:5]:
        x = scheduler.step(model(x, t), t, x).prev_sample
    assert torch.equal(sample(model, scheduler), fresh)
    scheduler.set_timesteps(12)
    model(x, scheduler.timesteps[0])
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


GUIDANCE = {
    "off": lambda step: 1,
    "two calls": lambda step: 2,
    "three calls": lambda step: 3,
    "some steps": lambda step: 2 if 3 <= step < 9 else 1,
}


@pytest.mark.parametrize("calls", GUIDANCE.values(), ids=GUIDANCE)
@torch.no_grad()
def test_each_branch_has_its_own_state_and_the_mask_follows_steps(calls):
    model, scheduler, cache = cached(STATIC)
    scheduler.set_timesteps(12)
    inputs, t = [noise(1, 5, 8, seed=seed) for seed in range(3)], torch.tensor(500.0)
    for step, timestep in enumerate(scheduler.timesteps):
        for x in inputs[: calls(step)]:
            torch.testing.assert_close(model(x, t), Toy()(x, t))
        scheduler.step(x, timestep, 0 * x)
    assert timeline(cache.stats, "0") == MASK
    assert all(d.skipped == (MASK[d.step] == "0") for d in cache.stats.decisions)


@pytest.mark.parametrize("config", [STATIC, ALWAYS])
@torch.no_grad()
def test_batched_guidance_that_ends_midway_computes_the_new_shape(config):
    model, scheduler, cache = cached(config)
    scheduler.set_timesteps(12)
    for step, timestep in enumerate(scheduler.timesteps):
        x, t = noise(2 if step < 5 else 1, 5, 8), torch.tensor(500.0)
        torch.testing.assert_close(model(x, t), Toy()(x, t))
        scheduler.step(x, timestep, 0 * x)
    assert cache.stats.decisions[5].reason == "input of another shape"
    assert "0" in timeline(cache.stats)[6:]


@each_rule
def test_with_gradients_on_nothing_is_skipped(config, caplog):
    gradients = []
    for model, scheduler in (cached(config)[:2], (Toy(), Euler())):
        sample.__wrapped__(model, scheduler).sum().backward()
        gradients.append(model.blocks[2].linear.weight.grad)
    assert torch.equal(*gradients)
    assert "gradients on" in warnings(caplog)[0]


Pair = namedtuple("Pair", "hidden extra")


@dataclasses.dataclass
class Record:
    hidden: torch.Tensor
    extra: None = None


WRAPPERS = {
    "tuple": (lambda x: (x, None), lambda out: out[0]),
    "list": (lambda x: [x], lambda out: out[0]),
    "namedtuple": (lambda x: Pair(x, torch.arange(3)), lambda out: out.hidden),
    "dict": (lambda x: {"hidden": x}, lambda out: out["hidden"]),
    "dataclass": (Record, lambda out: out.hidden),
    "output object": (lambda x: Transformer2DModelOutput(sample=x), lambda out: out.sample + 0 * out[0]),
}


def wrapping(wrap, unwrap):
    class Wrapped(Block):
        def forward(self, x, time):
            return wrap(super().forward(x, time))

    class Model(Toy):
        def forward(self, x, timestep):
            hidden = x * 1.0
            for block in self.blocks:
                output = block(hidden, timestep / 1000)
                assert type(output) is type(wrap(x))
                hidden = unwrap(output)
            return wrap(hidden - 0.5 * x)

    return Model(Wrapped)


@each_rule
@pytest.mark.parametrize(("wrap", "unwrap"), WRAPPERS.values(), ids=WRAPPERS)
def test_every_kind_of_output_gives_what_a_bare_tensor_gives(wrap, unwrap, config):
    model, scheduler, cache = cached(config, wrapping(wrap, unwrap))
    assert torch.equal(sample(lambda x, t: unwrap(model(x, t)), scheduler), sample(*cached(config)[:2]))
    assert "0" in timeline(cache.stats)


@each_rule
def test_any_other_output_is_a_type_error(config):
    class Box:
        def __init__(self, x):
            self.x = x

    model, scheduler, _ = cached(config, wrapping(Box, lambda box: box.x))
    with pytest.raises(TypeError, match="output of type Box"):
        sample(model, scheduler)


class InPlace(Block):
    def forward(self, x, time):
        x += 0.3 * torch.tanh(self.linear(x) + time)
        return x


class Scribbles(InPlace):
    def forward(self, x, time):
        return super().forward(x, time).clone()


@pytest.mark.parametrize("block", [InPlace, Scribbles])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("config", [PROBED, STATIC, PROBED.replace(fn=2, bn=1, forecast="taylor")])
def test_blocks_that_write_in_place_give_the_same_steps_and_result(block, mode, config):
    (*plain, plain_cache), (*writing, writing_cache) = cached(config), cached(config, Toy(block))
    with mode():
        assert torch.equal(sample(*plain), sample(*writing))
    assert plain_cache.stats == writing_cache.stats
    assert {"0", "1"} == set(timeline(plain_cache.stats)[1:])


@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_what_the_loop_adds_between_blocks_is_applied_once(in_place):
    class Controlled(Toy):
        def forward(self, x, timestep):
            x = x * 1.0
            for block in self.blocks:
                x = block(x, timestep / 1000)
                x = x.add_(1.0) if in_place else x + 1.0
            return x

    model, x, t = Controlled(layers=5), noise(1, 5, 8), torch.tensor(500.0)
    plain = model(x, t)
    cache = enable_cache(model, ALWAYS)
    with cache.request(steps=6):
        for step in range(6):
            cache.step(step)
            torch.testing.assert_close(model(x, t), plain)
    assert timeline(cache.stats) == "110010"


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@torch.no_grad()
def test_a_probe_that_is_not_finite_computes_and_warns_once(poison, caplog):
    model = Toy()
    cache = enable_cache(model, DBCacheConfig(threshold=1, warmup=1, max_consecutive=None))
    with cache.request(steps=8):
        for step in range(8):
            cache.step(step)
            x = noise(1, 5, 8)
            x[0, 0, 0] = poison if step in (3, 4) else 0
            output = model(x, torch.tensor(500.0))
    assert timeline(cache.stats) == "10011100"
    assert output.isfinite().all()
    assert len(warnings(caplog)) == 1


class CountsSyncs(TorchFunctionMode):
    """Counts the operations that would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = ("item", "tolist", "__bool__", "__float__", "__int__", "equal", "cpu", "nonzero")
        self.count += getattr(func, "__name__", "") in waits
        return func(*args, **kwargs or {})


@torch.no_grad()
def test_a_call_that_the_probe_decides_waits_for_the_device_once_and_any_other_never(monkeypatch):
    from dbcache import kernels

    monkeypatch.setattr(kernels, "_form_for", lambda _: kernels.plain)  # the CPU form may read what it likes
    model, scheduler, cache = cached(DBCacheConfig(mask="111010010001", warmup=2, threshold=0.1))
    scheduler.set_timesteps(12)
    x, waits = noise(1, 5, 8), []
    for t in scheduler.timesteps:
        with CountsSyncs() as syncs:
            output = model(x, t)
        waits.append(syncs.count)
        x = scheduler.step(output, t, x).prev_sample
    assert waits == [int(step == "0") for step in "111010010001"]
    assert waits == [int(d.difference is not None) for d in cache.stats.decisions]


@pytest.mark.parametrize(("order", "held"), [(1, 3), (2, 4)])
@torch.no_grad()
def test_taylor_holds_one_more_tensor_for_each_order_and_reuses_its_buffers(order, held):
    model, scheduler, cache = cached(ALWAYS.replace(forecast="taylor", taylor_order=order))
    before = live_tensors((1, 7, 8))
    sample(model, scheduler, steps=60, x=noise(1, 7, 8))
    assert cache.stats.bytes_held == held * 7 * 8 * 4
    assert live_tensors((1, 7, 8)) == before


@each_rule
@torch.no_grad()
def test_two_experts_with_named_blocks_and_marked_steps(config):
    class Foreign(torch.nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.trunk = Toy(seed=seed)

        def forward(self, x, sigma):
            return self.trunk(x, sigma)

    experts = [Foreign(0), Foreign(1)]
    with pytest.raises(ValueError, match="blocks="):
        enable_cache(experts, threshold=0.24)
    lists = [expert.trunk.blocks for expert in experts]
    for blocks in ("trunk.blocks", lists, [*lists[0], *lists[1]]):
        cache = enable_cache(experts, config, blocks=blocks)
        x = noise(1, 5, 8)
        with blocks_run(None, [*lists[0], *lists[1]]) as ran, cache.request(steps=16):
            for step in range(16):
                cache.step(step)
                x = x - experts[step >= 7](x, torch.tensor(1000.0 - 60 * step)) / 16
        assert timeline(cache.stats)[7] == "1"
        assert len(ran) == cache.stats.blocks_run < 0.7 * 16 * 4
    disable_cache(experts)
    assert type(experts[1]) is Foreign


@torch.no_grad()
def test_a_model_with_no_clock_computes_in_full_and_says_so(caplog):
    model = Toy()
    enable_cache(model, ALWAYS)
    with blocks_run(model) as ran:
        sample(model, Euler())
    assert len(ran) == 12 * 4
    (warning,) = warnings(caplog)
    assert "scheduler=" in warning


def test_misuse_of_the_clock_is_named():
    model = Toy()
    cache = enable_cache(model, ALWAYS)
    pytest.raises(RuntimeError, cache.step, 0).match("cache.request")
    pytest.raises(TypeError, enable_cache, model, scheduler="euler").match("diffusers scheduler")
    pytest.raises(TypeError, enable_cache, model, group="world").match("process group")
    for arguments in ({}, {"steps": 0}, {"steps": 2.5}, {"steps": 4, "scheduler": Euler()}):
        with pytest.raises(ValueError, match="steps"), cache.request(**arguments):
            pass
    with cache.request(steps=4):
        pytest.raises(ValueError, cache.step, 4).match("from 0 to 3")


def test_a_loop_on_a_copy_of_the_scheduler_is_not_silently_uncached(caplog):
    model, scheduler, _ = cached()
    sample(model, copy.deepcopy(scheduler))
    (warning,) = warnings(caplog)
    assert "the scheduler that the loop uses" in warning


@each_rule
@torch.no_grad()
def test_forgetting_to_mark_the_steps_is_said(config, caplog):
    model = Toy()
    with enable_cache(model, config).request(steps=10):
        for _ in range(10):
            model(noise(1, 5, 8), torch.tensor(500.0))
    assert "every call counted as step 0" in " ".join(warnings(caplog))


def test_one_of_two_experts_may_be_freed():
    experts = [Toy(), Toy()]
    cache = enable_cache(experts, ALWAYS)
    del experts[0]
    gc.collect()
    with cache.request(steps=4):
        cache.step(1)
    disable_cache(experts)
    assert type(experts[0]) is Toy


def test_blocks_that_are_foreign_or_listed_twice_are_refused():
    model = Toy()
    pytest.raises(TypeError, enable_cache, model, blocks=[*model.blocks, *Toy().blocks]).match("this Block")
    pytest.raises(ValueError, enable_cache, model, blocks=["blocks", "blocks"]).match("listed twice")


@torch.no_grad()
def test_a_step_may_be_marked_again_before_each_branch():
    model, x = Toy(), noise(1, 5, 8)
    cache = enable_cache(model, ALWAYS.replace(forecast="taylor"))
    with cache.request(steps=8):
        for step in range(8):
            for sign in (1, -1):
                cache.step(step)
                model(sign * x, torch.tensor(900.0 - 100 * step))
    assert timeline(cache.stats, "0") == timeline(cache.stats, "1") == "11001001"
