"""Each safeguard earns its place: there is a run that is clearly worse without it."""

import pytest
import torch

from dbcache import enable_cache
from dbcache.engine import branches
from dbcache.forecast import observer
from dbcache.stepcache import payback
from subjects.builders import generate, wan_t2v
from subjects.weights import noise
from tests.forecast.support import gain
from tests.forecast.test_schedulers import Exact
from tests.support import ALWAYS, Euler


def loop(rough=False, prompt=lambda step: 1.0, edit_at=None):
    """A function that returns the cached result and the uncached one."""

    @torch.no_grad()
    def run(model, scheduler):
        scheduler.set_timesteps(30)
        x = noise(1, 1, 32, 32)
        for step, t in enumerate(scheduler.timesteps):
            scale[0] = 1 + 0.2 * rough * (step // 3 % 2)
            x = scheduler.step(model(x, t, prompt(step)), t, x).prev_sample
            x = x + 0.3 * (step == edit_at) * noise(1, 1, 32, 32, seed=9)
        return x

    def both():
        model, scheduler = Exact({}), Euler(shift=3.0)
        model.register_forward_hook(lambda model, args, output: scale[0] * output)
        reference = run(model, scheduler)
        with enable_cache(model, plan="100" * 10).request(scheduler=scheduler):
            return run(model, scheduler), reference

    scale = [1]
    return both


def blocks_that_matter_little():
    pipe, call = wan_t2v()
    reference = generate(pipe, call)
    enable_cache(pipe, ALWAYS, payback=True)
    return generate(pipe, call), reference


CASES = {
    "a live head": (blocks_that_matter_little, payback, "BLOCKS_MATTER", (-2, -1)),
    "an edit": (loop(edit_at=26), observer, "EDIT_RATIO", 0),
    "a rough model": (loop(rough=True), observer, "trust", lambda move, *_: move.new_ones(len(move), 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_without_it_the_result_is_worse(case, monkeypatch):
    run, *without = CASES[case]
    guarded, reference = run()
    monkeypatch.setattr(*without)
    assert gain(guarded, run()[0], reference) > 2


def test_a_new_prompt_that_goes_unseen_makes_the_result_worse(monkeypatch):
    run = loop(prompt=lambda step: 1.0 + 2 * (step >= 27))
    guarded, reference = run()
    monkeypatch.setattr(branches, "_conditioning", lambda *_: ())
    assert gain(guarded, run()[0], reference) > 2
