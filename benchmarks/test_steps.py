"""All the cache's own work in a step, through the real hooks, and how it grows."""

import gc

import pytest
import torch

from benchmarks.figures import DTYPE_NAMES, Figure
from benchmarks.free_model import FreeModel, activations, under_cache_dit, under_dbcache

LINEAR = 13  # ten times the work, with room for noise and for the smaller run's use of the processor's cache


@pytest.mark.parametrize("kind", ["Skipped", "Computed", "Warm-up"])
def test_own_work_in_a_step(kind, device, dtype, hidden_shape, calls, race, report):
    rounds = 7
    steps = (rounds + 1) * calls + 1
    warmup = steps if kind == "Warm-up" else 1
    tensors = activations(hidden_shape, dtype, device)
    ours, peer = (FreeModel(tensors, changing=kind == "Computed") for _ in range(2))
    with under_dbcache(ours, steps, warmup) as our_step, under_cache_dit(peer, steps, warmup) as peer_step:
        our_step(), peer_step()
        seconds = race(rounds, our_step, calls, peer=peer_step)
    assert ours.computed_steps == peer.computed_steps == (1 if kind == "Skipped" else len(ours.stack[0].calls))
    name, target = f"{kind} step, {DTYPE_NAMES[dtype]}", 3 if device == "cpu" else None
    report(Figure(name, seconds["ours"], "cache-dit", seconds["peer"], at_least=target))


def test_hook_overhead_for_each_block(device, race, report):
    rounds, blocks = 100, 400  # so many blocks that the work done once a step hardly counts
    tensors = activations((1, 16, 16), torch.float32, device)
    hooked, bare = (FreeModel(tensors, changing=True, blocks=blocks) for _ in range(2))
    with under_dbcache(hooked, rounds + 2) as step:
        seconds = race(rounds, step, bare=lambda: bare(bare.start))
    assert hooked.computed_steps == bare.computed_steps
    ours, baseline = seconds["ours"] / blocks, seconds["bare"] / blocks
    report(Figure("Call of an empty block", ours, "without a hook", baseline, at_most=20, form="cost"))


def test_ten_times_the_tokens(device, calls, race, report):
    rounds, tokens = 5, 7_560 if device == "cuda" else 4_095
    pairs = (rounds + 1) * calls  # of a skipped and a computed step
    few, many = (FreeModel(activations((1, n, 5_120), torch.bfloat16, device)) for n in (tokens, 10 * tokens))
    with (
        under_dbcache(few, 2 * pairs + 1, max_consecutive=1) as small,
        under_dbcache(many, 2 * pairs + 1, max_consecutive=1) as large,
    ):
        small(), large()
        seconds = race(rounds, lambda: (large(), large()), calls, few=lambda: (small(), small()))
    assert 1 < few.computed_steps == many.computed_steps == len(many.stack[0].calls) // 2 + 1
    name = f"Two steps at {10 * tokens:,} tokens"
    report(Figure(name, seconds["ours"], f"{tokens:,} tokens", seconds["few"], at_most=LINEAR, form="cost"))


def request(tensors, steps, at_end=lambda: None):
    """One request in which every other step is skipped."""
    model = FreeModel(tensors)
    with under_dbcache(model, steps, max_consecutive=1) as step:
        for _ in range(steps):
            step()
        at_end()
    assert model.computed_steps == steps // 2


def test_ten_times_the_steps(device, race, report):
    tensors = activations((1, 256, 512), torch.float32, device)  # small, so that the bookkeeping shows
    seconds = race(5, lambda: request(tensors, 400), few=lambda: request(tensors, 40))
    held, before = [], live_tensor_bytes()
    for steps in (40, 400):
        request(tensors, steps, at_end=lambda: held.append(live_tensor_bytes() - before))
    report(
        Figure("A request of 400 steps", seconds["ours"], "40 steps", seconds["few"], at_most=LINEAR, form="cost"),
        Figure("Tensors held at 400 steps", held[1], "40 steps", held[0], at_most=1, form="bytes"),
    )


def live_tensor_bytes():
    gc.collect()
    storages = [thing.untyped_storage() for thing in gc.get_objects() if type(thing) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
