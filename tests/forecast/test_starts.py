"""Where a request begins and ends, in loops that have no diffusers scheduler to tell."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import diffusers
import pytest
import torch

from dbcache import enable_cache
from dbcache.forecast.path import Path
from subjects.weights import noise
from tests.forecast.support import gain
from tests.forecast.test_schedulers import BETAS, Exact
from tests.forecast.test_streams import SIGMAS, START, Model, euler, flow
from tests.support import Euler, sample, warnings

STANDING = {"counted": {"steps": 30}, "sigmas": {"scheduler": SimpleNamespace(sigmas=SIGMAS)}}
STRAYS = {
    "a warm-up at the first timestep": lambda model: model(START, SIGMAS[0]),
    "a warm-up midway": lambda model: model(START, SIGMAS[20]),
    "a cancelled run": lambda model: euler(model, SIGMAS[:9]),
    "a shorter run": lambda model: euler(model, SIGMAS[10:]),
}


def alone(sigmas=SIGMAS):
    with enable_cache(model := Model(flow), speedup=2.5).request(sigmas=sigmas):
        return euler(model, sigmas)


# With no count of calls, one at the first timestep is one more guidance branch.
@pytest.mark.parametrize(
    ("stray", "route"), [*((each, "counted") for each in STRAYS), *((each, "sigmas") for each in list(STRAYS)[1:])]
)
@torch.no_grad()
def test_what_came_before_a_run_does_not_change_it(stray, route):
    cache = enable_cache(model := Model(flow), speedup=2.5, **STANDING[route])
    STRAYS[stray](model)
    for _ in range(2):
        torch.testing.assert_close(euler(model), alone(), atol=1e-4, rtol=0)
        assert cache.stats.completed and not cache.stats.notes


@pytest.mark.parametrize("options", STANDING.values(), ids=STANDING)
@torch.no_grad()
def test_an_abandoned_loops_latent_at_a_much_later_timestep_computes(options):
    enable_cache(model := Model(flow), speedup=2.5, **options)
    x = euler(model, SIGMAS[:8])
    assert torch.equal(model(x, SIGMAS[25]), flow(x, SIGMAS[25]))


@pytest.mark.parametrize("told", [{"sigmas": SIGMAS}, {"steps": 30}], ids=list)
def test_marks_may_begin_midway(told):
    cache, steps = enable_cache(model := Model(flow), speedup=2.5), iter(range(10, 30))
    with cache.request(**told):
        result = euler(lambda x, sigma: cache.step(next(steps)) or model(x, sigma), SIGMAS[10:])
    assert model.calls == 8 and not cache.stats.notes
    torch.testing.assert_close(result, alone(SIGMAS[10:]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("rises", [False, True])
def test_timesteps_may_begin_midway(rises):
    model = Model(lambda x, t: flow(x, 1 - t if rises else t))
    with (cache := enable_cache(model, speedup=2.5)).request(sigmas=SIGMAS):
        result = euler(lambda x, sigma: model(x, 1 - sigma if rises else sigma), SIGMAS[5:])
    assert model.calls == 10 and cache.stats.completed and not cache.stats.notes
    assert gain(result, alone(SIGMAS[5:]), euler(flow, SIGMAS[5:])) > -1.5


@torch.no_grad()
def test_a_scheduler_that_keeps_no_step_index_may_begin_midway_on_plain_numbers():
    scheduler, results = diffusers.DDIMScheduler(**BETAS, clip_sample=False), []
    cache = enable_cache(model := Exact(scheduler.config), speedup=2.5, scheduler=scheduler)
    for given in (lambda t: t, int):
        scheduler.set_timesteps(30)
        x = START
        for t in map(given, scheduler.timesteps[10:]):
            x = scheduler.step(model(x, t), t, x).prev_sample
        results.append(x)
        assert (cache.stats.steps, cache.stats.completed) == (20, True)
    assert torch.equal(*results)


@pytest.mark.parametrize("marks", [False, True])
def test_sigmas_may_lack_their_end_and_a_block_may_hold_several_loops(marks):
    def velocity(x, sigma):
        if marks:
            cache.step(SIGMAS.tolist().index(sigma))
        return model(x, sigma)

    cache = enable_cache(model := Model(flow), speedup=2.5, on_request=(reported := []).append)
    with cache.request(sigmas=SIGMAS[:-1]):
        first, second = euler(velocity), euler(velocity)
    assert torch.equal(first, second) and model.calls == 24 and [each.completed for each in reported] == [True, True]
    assert gain(first, alone(), euler(flow)) > -1.5


@pytest.mark.parametrize("shift", [1, 12])
def test_sigmas_that_are_not_the_loops_are_named(shift, caplog):
    with enable_cache(model := Model(flow), speedup=2.5).request(sigmas=Path.shifted(30, shift).sigma):
        euler(model)
    assert "sigmas" in " ".join(warnings(caplog))


def test_threads_that_each_enable_their_own_sigmas_each_equal_their_run_alone():
    model, barrier = Model(flow), threading.Barrier(2, timeout=60)
    schedules = [SIGMAS, torch.tensor(Path.shifted(30, 7).sigma, dtype=torch.float32)]

    def work(sigmas):
        enable_cache(model, speedup=2.5, scheduler=SimpleNamespace(sigmas=sigmas))
        return euler(lambda x, sigma: (barrier.wait(), model(x, sigma))[1], sigmas)

    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(work, schedules), map(alone, schedules)))


@torch.no_grad()
def test_the_latent_is_found_by_its_name_and_an_argument_before_it_is_conditioning():
    class PromptFirst(torch.nn.Module):
        def forward(self, prompt, x, t):
            return flow(x, t) + prompt

    prompt = torch.zeros_like(START)
    with (cache := enable_cache(model := PromptFirst(), speedup=2.5)).request(sigmas=SIGMAS):
        assert torch.equal(euler(lambda x, sigma: model(prompt, x, sigma)), alone())
    skipped = cache.stats.plan.rindex("0")
    with cache.request(sigmas=SIGMAS):
        euler(lambda x, sigma: model(prompt + (sigma <= SIGMAS[skipped]), x, sigma))
    assert cache.stats.plan[skipped] == "1"


@torch.no_grad()
def test_branches_may_lie_side_by_side_in_a_batch():
    def run(join, split):
        x, scales = noise(3, 1, 32, 32), join(torch.ones(3, 1, 1, 1), torch.full((3, 1, 1, 1), 0.5))
        with cache.request(sigmas=SIGMAS):
            for sigma, change in zip(SIGMAS, SIGMAS.diff(), strict=False):
                prompted, other = split(model(join(x, x), 1000 * sigma, scales))
                x = x + change * other.lerp(prompted, 4)
        return x

    cache = enable_cache(model := Exact({}), speedup=2.5)
    joined = run(lambda *parts: torch.cat(parts), lambda v: v.chunk(2))
    side_by_side = run(lambda *parts: torch.stack(parts, 1).flatten(0, 1), lambda v: (v[::2], v[1::2]))
    torch.testing.assert_close(side_by_side, joined, atol=1e-4, rtol=0)


def test_a_packed_output_that_is_no_v_is_only_reused_and_a_warning_says_so(caplog):
    model, scheduler = Model(lambda x, t: (x - t / 1000 * flow(x, t / 1000)).flatten(1)), Euler()
    enable_cache(model, speedup=2.5, scheduler=scheduler)
    sample(lambda x, t: (x - model(x, t).view(x.shape)) / (t / 1000), scheduler, 30, START)
    (warning,) = warnings(caplog)
    assert "plain reuse" in warning and "layout of none of its inputs" in warning
