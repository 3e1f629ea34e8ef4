"""`steps=`: a loop that tells nothing, so the calls are counted."""

import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from subjects.weights import noise
from tests.support import ALWAYS, Toy, blocks_run, live_tensors, timeline

MASK = "11010010"
STATIC = DBCacheConfig(mask=MASK, mask_policy="static")
BLOCKS = 4 * 4 + 4  # that one branch runs under it
TIMESTEPS = torch.linspace(1000, 125, 8)


@torch.no_grad()
def loop(model, timesteps=TIMESTEPS, branches=1, tokens=5):
    """The output, and how many blocks ran."""
    x = noise(1, tokens, 8)
    with blocks_run(model) as ran:
        for timestep in timesteps:
            x = x - 0.1 * sum(model(x + branch, timestep) for branch in range(branches))
    return x, len(ran)


def assert_same(run, expected):
    assert run[1] == expected[1] and torch.equal(run[0], expected[0])


@pytest.mark.parametrize("branches", [1, 2])
@pytest.mark.parametrize("config", [STATIC, ALWAYS, DBCacheConfig(speedup=2)], ids=["mask", "threshold", "speedup"])
def test_counted_steps_equal_marked_ones_in_each_request(config, branches):
    model, reported = Toy(), []
    cache = enable_cache(model, config)

    def marked():
        for step, timestep in enumerate(TIMESTEPS):
            cache.step(step)
            yield timestep

    with cache.request(steps=8):
        expected = loop(model, marked(), branches)
    assert expected[1] < 8 * 4 * branches
    enable_cache(model, config, steps=8, calls_per_step=branches, on_request=reported.append)
    for _ in range(2):
        assert_same(loop(model, branches=branches), expected)
    assert [stats.completed for stats in reported] == [True, True]


def test_the_last_call_frees_the_tensors():
    model = Toy()
    enable_cache(model, ALWAYS, steps=8)
    loop(model, TIMESTEPS[:7], tokens=37)
    assert live_tensors((1, 37, 8)) > 0
    loop(model, TIMESTEPS[7:], tokens=37)
    assert live_tensors((1, 37, 8)) == 0


@pytest.mark.parametrize("timesteps", [TIMESTEPS, TIMESTEPS.flip(0)], ids=["falling", "rising"])
def test_the_return_of_the_first_timestep_ends_an_abandoned_request(timesteps):
    model, reported = Toy(), []
    enable_cache(model, STATIC, steps=8, calls_per_step=2, on_request=reported.append)
    expected = loop(model, timesteps, branches=2)
    loop(model, timesteps[:3], branches=2)
    assert_same(loop(model, timesteps, branches=2), expected)
    assert [stats.completed for stats in reported] == [True, False, True]


@pytest.mark.parametrize("step", [0, 3])
def test_a_call_that_fails_ends_its_request(step):
    model = Toy()
    enable_cache(model, STATIC, steps=8, calls_per_step=2)
    other = TIMESTEPS - 1
    expected = loop(model, other, branches=2)
    loop(model, TIMESTEPS[:step], branches=2)
    with torch.no_grad(), pytest.raises(RuntimeError):
        model(noise(1, 5, 3), TIMESTEPS[step])
    assert_same(loop(model, other, branches=2), expected)


def test_a_timestep_that_stays_the_same_begins_no_request():
    model = Toy()
    cache = enable_cache(model, STATIC, steps=8)
    assert loop(model, torch.full((8,), 500.0))[1] == BLOCKS
    assert timeline(cache.stats) == MASK


def test_enabling_again_is_a_refresh():
    model = Toy()
    cache = enable_cache(model, ALWAYS, steps=20)
    loop(model, TIMESTEPS[:1])
    assert enable_cache(model, STATIC, steps=8) is cache
    assert loop(model)[1] == BLOCKS
    assert timeline(cache.stats) == MASK and cache.stats.completed


def test_each_expert_counts_its_own_steps():
    experts = Toy(), Toy(seed=1)
    for expert, mask in zip(experts, ("101", "11001"), strict=True):
        enable_cache(expert, DBCacheConfig(mask=mask, mask_policy="static"), steps=len(mask))
    for _ in range(2):
        assert loop(experts[0], TIMESTEPS[:3])[1] == 2 * 4 + 1
        assert loop(experts[1], TIMESTEPS[3:])[1] == 3 * 4 + 2


def test_requests_of_one_step_compute_without_a_warning(caplog):
    model = Toy()
    enable_cache(model, ALWAYS, steps=1, calls_per_step=2)
    assert [loop(model, TIMESTEPS[:1], branches=2)[1] for _ in range(3)] == [8] * 3
    assert not caplog.records


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"steps": 4, "calls_per_step": 1.5}, "calls_per_step is 1.5"),
        ({"calls_per_step": 2}, "needs steps="),
        ({"steps": 4, "scheduler": object()}, "leave it out"),
    ],
)
def test_bad_counts_are_refused(arguments, message):
    pytest.raises(ValueError, enable_cache, Toy(), ALWAYS, **arguments).match(message)
