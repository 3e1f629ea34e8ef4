"""`speedup=S` runs at most 1/S of the blocks, whatever the loop does."""

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dbcache import DBCacheConfig, enable_cache
from subjects.builders import flux, generate, wan_i2v, wan_t2v, wan_ti2v
from subjects.weights import noise
from tests.support import WAN_HIDDEN, Euler, Toy, blocks_run, cached, live_tensors, sample, timeline, warnings


@pytest.mark.parametrize("build", [wan_t2v, wan_i2v, wan_ti2v, flux])
def test_the_budget_holds_on_pipelines_and_one_is_the_uncached_run(build, caplog):
    pipe, call = build()
    call |= {"num_inference_steps": 20}
    with blocks_run(pipe) as uncached:
        plain = generate(pipe, call)
    cache = enable_cache(pipe, DBCacheConfig(speedup=1))
    assert torch.equal(generate(pipe, call), plain)
    for speedup in (2.5, 4):
        with blocks_run(pipe) as ran, cache.override(speedup=speedup):
            result = generate(pipe, call)
        assert len(ran) == cache.stats.blocks_run == len(uncached) / speedup
        assert (result - plain).norm() < 0.2 * plain.norm()
    (warning,) = warnings(caplog)
    assert "20 steps cannot bear speedup=4" in warning


def test_each_experts_first_step_computes():
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, DBCacheConfig(speedup=5))
    generate(pipe, call | {"num_inference_steps": 20, "guidance_scale_2": 1.5})
    second = next(decision for decision in cache.stats.decisions if decision.expert == "transformer_2")
    assert timeline(cache.stats)[0] == "1"
    assert not second.skipped


def test_a_speedup_that_two_experts_cannot_reach_names_that_cause(caplog):
    pipe, call = wan_t2v()
    enable_cache(pipe, speedup=3)
    generate(pipe, call | {"num_inference_steps": 4})
    assert "speedup=3 was missed, because each expert's first step computes" in " ".join(warnings(caplog))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(24, 50), st.floats(1.1, 4), st.floats(0, 1), st.floats(0, 1), st.integers(1, 3))
@torch.no_grad()
def test_the_budget_holds_with_guidance_on_any_stretch_of_steps(steps, speedup, start, end, calls):
    model, scheduler, cache = cached(DBCacheConfig(speedup=speedup))
    scheduler.set_timesteps(steps)
    x, uncached = noise(1, 5, 8), 0
    with blocks_run(model) as ran:
        for step, t in enumerate(scheduler.timesteps):
            outputs = [model(x, t) for _ in range(calls if start <= step / steps < end else 1)]
            uncached += 4 * len(outputs)
            x = scheduler.step(sum(outputs) / len(outputs), t, x).prev_sample
    assert len(ran) * speedup <= uncached + 1e-6
    assert (len(ran) + 4 * 2 * calls) * speedup > 0.85 * uncached, "most of the budget is used"
    assert "speedup_missed" not in cache.stats.note_codes


@pytest.mark.parametrize("switch", [1, 9, 23])
@torch.no_grad()
def test_the_budget_holds_where_nothing_tells_when_the_experts_change(switch):
    experts, scheduler = [Toy(seed=0), Toy(seed=1)], Euler()
    cache = enable_cache(experts, DBCacheConfig(speedup=4), scheduler=scheduler)
    with blocks_run(experts) as ran:
        sample(lambda x, t: experts[(scheduler.step_index or 0) >= switch](x, t), scheduler, steps=24)
    assert 5 * 4 <= len(ran) <= 24 * 4 / 4
    assert timeline(cache.stats)[switch] == "1"


@pytest.mark.parametrize(("steps", "speedup", "computed"), [(4, 1.33, 3), (8, 2, 4), (4, 2, 2), (8, 3, 2)])
def test_few_steps_skip_what_was_asked_and_too_few_get_a_warning(steps, speedup, computed, caplog):
    model, scheduler, _ = cached(DBCacheConfig(speedup=speedup))
    with blocks_run(model) as ran:
        sample(model, scheduler, steps=steps)
    assert len(ran) == 4 * computed
    assert [f"{steps} steps cannot bear" in each for each in warnings(caplog)] == [True] * (computed < 3)


class Prompted(Toy):
    def forward(self, x, timestep, prompt):
        return super().forward(x, timestep) + prompt


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 60), st.integers(2, 30), st.integers(1, 3), st.none() | st.floats(0.1, 0.9))
@torch.no_grad()
def test_computed_steps_computes_exactly_that_many_of_any_longer_run(steps, count, calls, switch):
    """A second expert takes over with no notice, or never does."""
    experts, scheduler, x = [Prompted(seed=0), Prompted(seed=1)], Euler(), noise(1, 5, 8)
    cache = enable_cache(experts, computed_steps=count, scheduler=scheduler)
    scheduler.set_timesteps(steps)
    with blocks_run(experts) as ran:
        for step, t in enumerate(scheduler.timesteps):
            model = experts[switch is not None and step >= switch * steps]
            x = scheduler.step(sum(model(x, t, prompt) for prompt in range(calls)) / calls, t, x).prev_sample
    assert len(ran) == 4 * calls * min(count, steps)
    assert "speedup_missed" not in cache.stats.note_codes


def test_computed_steps_gives_what_the_same_speedup_gives(monkeypatch):
    pipe, call = wan_t2v()
    call |= {"num_inference_steps": 30}
    enable_cache(pipe, speedup=2.5)
    expected = generate(pipe, call)
    monkeypatch.setenv("DBCACHE_COMPUTED_STEPS", "12")
    cache = enable_cache(pipe)
    assert torch.equal(generate(pipe, call), expected) and cache.stats.plan.count("1") == 12


@pytest.mark.parametrize(("steps", "count", "warns"), [(20, 7, True), (20, 8, False), (13, 6, True), (12, 6, False)])
def test_fewer_than_eight_computed_steps_get_a_warning_unless_the_run_is_short(steps, count, warns):
    model, scheduler, cache = cached(DBCacheConfig(computed_steps=count))
    sample(model, scheduler, steps=steps)
    assert cache.stats.note_codes == ["too_few_steps"] * warns


def test_no_hidden_tensor_is_held_and_the_state_does_not_grow_with_the_steps():
    pipe, call = wan_t2v()
    cache = enable_cache(pipe, DBCacheConfig(speedup=2))
    before = live_tensors(WAN_HIDDEN)

    def check(pipe, step, timestep, tensors):
        assert step != 9 or live_tensors(WAN_HIDDEN) == before
        return tensors

    for steps in (16, 60):
        generate(pipe, call | {"num_inference_steps": steps, "callback_on_step_end": check})
        assert cache.stats.bytes_held == 8 * call["latents"].nbytes  # for each branch: v, two moves, and the payback


def test_what_a_callback_does_to_the_sample_is_kept():
    pipe, call = flux()
    cache = enable_cache(pipe, DBCacheConfig(speedup=3))
    plain = generate(pipe, call)
    skipped = timeline(cache.stats).rindex("0")

    def paint(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] + (step == skipped - 1)}

    assert (generate(pipe, call | {"callback_on_step_end": paint}) - plain).mean() > 0.3


def test_a_thousand_steps_can_be_planned():
    model, scheduler, cache = cached(DBCacheConfig(speedup=50), scheduler=diffusers.DDIMScheduler)
    assert sample(model, scheduler, steps=1000).isfinite().all()
    assert timeline(cache.stats).count("1") == 20
