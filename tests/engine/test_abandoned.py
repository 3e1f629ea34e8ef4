"""State belongs to a request: no other call is answered from it, and dropping the last reference frees it."""

import copy
import gc
import pickle
import threading
import tracemalloc
import weakref

import pytest
import torch

from dbcache import enable_cache
from subjects.builders import flux, generate
from subjects.weights import noise
from tests.support import ALWAYS, Euler, Toy, sample

LOOPS = {
    "as they are": lambda x, t: (x, t),
    "a plain number": lambda x, t: (x, float(t)),
    "joined and scaled": lambda x, t: (torch.cat([0.5 * x] * 2), t.expand(2) / 1000),
}
STRAYS = {
    "another input and time": lambda x, t: (noise(1, 5, 8, seed=3), torch.tensor(1234.0)),
    "another input": lambda x, t: (noise(1, 5, 8, seed=3), t),
    "another time": lambda x, t: (x, t * 0.9),
}


class Batched(Toy):
    def forward(self, x, timestep):
        return super().forward(x, torch.as_tensor(timestep).max())


@torch.no_grad()
def abandon(model, scheduler, steps, after, given=LOOPS["as they are"]):
    scheduler.set_timesteps(steps)
    x = noise(1, 5, 8)
    for t in scheduler.timesteps[:after]:
        x = scheduler.step(model(*given(x, t))[:1], t, x).prev_sample
    return x


@pytest.mark.parametrize("config", [{"speedup": 3}, ALWAYS], ids=["speedup", "threshold"])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("stray", STRAYS)
@torch.no_grad()
def test_a_call_after_an_abandoned_loop_gets_the_models_own_output(config, loop, stray):
    model, plain, scheduler = Batched(), Batched(), Euler()
    cache = enable_cache(model, config, scheduler=scheduler)
    for after in range(1, 20):
        x = abandon(model, scheduler, 20, after, LOOPS[loop])
        arguments = LOOPS[loop](*STRAYS[stray](x, scheduler.timesteps[after]))
        for _ in range(2):
            assert torch.equal(model(*arguments), plain(*arguments))
    assert "0" in cache.stats.plan


def test_abandoned_loops_go_with_their_schedulers():
    model, schedulers, reported = Toy(), [], []

    def serve():
        enable_cache(model, speedup=2, scheduler=(own := Euler()), on_request=reported.append)
        schedulers.append(weakref.ref(own))
        schedulers.append(weakref.ref(abandon(model, own, 12, 7)))

    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    before = tensors()
    for thread in [threading.Thread(target=serve) for _ in range(5)]:
        thread.start()
        thread.join()
    serve()
    assert tensors() == before and not any(each() is not None for each in schedulers)
    assert [stats.completed for stats in reported] == [False] * 6


@pytest.mark.parametrize("bare", [False, True])
def test_an_owner_that_listens_to_its_own_requests_is_freed(bare):
    class Owner:
        heard = 0

        def log(self, stats):
            self.heard += 1

    owner = Owner()
    if bare:
        owner.target, scheduler = Toy(), Euler()
        cache = enable_cache(owner.target, speedup=2, scheduler=scheduler, on_request=owner.log)
        sample(owner.target, scheduler)
    else:
        owner.target, call = flux()
        cache = enable_cache(owner.target, speedup=2, on_request=owner.log)
        generate(owner.target, call)
    assert owner.heard == 1
    gone = weakref.ref(owner.target)
    del owner
    gc.collect()
    assert gone() is None and cache.stats.completed


def test_the_callback_is_in_no_copy_or_pickle():
    model, attributes = Toy(), set(vars(Toy()))
    enable_cache(model, speedup=2, on_request=lambda stats: None)
    for other in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert set(vars(other)) == attributes


def test_a_huge_warmup_costs_no_memory():
    model, scheduler = Toy(), Euler()
    cache = enable_cache(model, speedup=2, warmup=10**7, scheduler=scheduler)
    tracemalloc.start()
    sample(model, scheduler, 10)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6 and cache.stats.plan == "1111100000"


def test_more_steps_than_the_limit_are_refused_before_the_first():
    model, scheduler = Toy(), Euler()
    cache = enable_cache(model, speedup=3, scheduler=scheduler)
    with pytest.raises(ValueError, match=r"5,000 steps.*at most 2,000.*threshold="):
        sample(model, scheduler, 5000)
    assert cache.stats.blocks_run == 0
