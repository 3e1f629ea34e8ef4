"""Each safeguard earns its place: there is a run that is clearly worse without it."""

import pytest
import torch

from dbcache import enable_cache
from dbcache.forecast import forecaster
from dbcache.stepcache import guard
from dbcache.stepcache.corrector import Corrector
from subjects.builders import generate, wan_t2v
from subjects.weights import noise
from tests.forecast.support import gain
from tests.forecast.test_schedulers import Exact
from tests.support import ALWAYS, Euler

NEVER = (-2, -1)  # a ramp that every ratio is above


def loop(scale=lambda step: 1, prompt=lambda step: 1.0, edit_at=None):
    """A function that returns the cached result and the uncached one."""

    @torch.no_grad()
    def run(model, scheduler):
        scheduler.set_timesteps(30)
        x = noise(1, 1, 32, 32)
        for step, t in enumerate(scheduler.timesteps):
            x = scheduler.step(scale(step) * model(x, t, prompt(step)), t, x).prev_sample
            x = x + 0.3 * (step == edit_at) * noise(1, 1, 32, 32, seed=9)
        return x

    def both():
        model, scheduler = Exact({}), Euler(shift=3.0)
        reference = run(model, scheduler)
        enable_cache(model, plan="100" * 10, scheduler=scheduler)
        return run(model, scheduler), reference

    return both


def blocks_that_matter_little():
    pipe, call = wan_t2v()
    reference = generate(pipe, call)
    enable_cache(pipe, ALWAYS, payback=True)
    return generate(pipe, call), reference


CASES = {
    "varying guidance": (loop(scale=lambda step: 1 + step % 2), guard, "STALE_COPY", NEVER),
    "a live head": (blocks_that_matter_little, guard, "STALE_HEAD", NEVER),
    "an edit": (loop(edit_at=26), guard, "EDIT", NEVER),
    "a new prompt": (loop(prompt=lambda step: 1.0 + 2 * (step >= 27)), Corrector, "jump", lambda *_: None),
    "a rough model": (
        loop(scale=lambda step: 1 + 0.2 * (step // 3 % 2)),
        forecaster,
        "trust",
        lambda move, *_: move.new_ones(len(move), 1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_without_it_the_result_is_worse(case, monkeypatch):
    run, *without = CASES[case]
    guarded, reference = run()
    monkeypatch.setattr(*without)
    assert gain(guarded, run()[0], reference) > 2
