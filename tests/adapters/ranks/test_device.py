"""NCCL gathers objects through the thread's current GPU, which in a server's worker thread is 0 on every rank."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dbcache import enable_cache
from subjects.weights import noise
from tests.adapters.ranks.world import on_ranks
from tests.support import RULES, Euler, Toy, sample, timeline


def _request_in_a_thread(model, scheduler, device="cpu"):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(sample, model, scheduler, x=noise(1, 5, 8).to(device)).result()


def _gpus_at_each_gather(config):
    """With no GPU, a list stands for the thread's current one. The weights are on the CPU, as if offloaded."""
    current, seen, gather = [0], [], dist.all_gather_object

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    def watched(*args, **kwargs):
        seen.append(current[-1])
        gather(*args, **kwargs)

    model, scheduler = Toy(), Euler()
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, current_device=lambda: 4 + dist.get_rank()):
        enable_cache(model, config, scheduler=scheduler, group=dist.group.WORLD)
    with mock.patch.object(torch.cuda, "device", device), mock.patch.object(dist, "all_gather_object", watched):
        _request_in_a_thread(model, scheduler)
    return set(seen)


@pytest.mark.parametrize("rule", ["threshold", "speedup"])
def test_a_worker_thread_gathers_on_the_gpu_that_was_current_when_the_cache_was_enabled(rule):
    assert on_ranks(2, _gpus_at_each_gather, RULES[rule]) == [{4}, {5}]


def _on_own_gpu(config):
    device = torch.device("cuda", dist.get_rank())
    model, scheduler = Toy().to(device), Euler()
    cache = enable_cache(model, config, scheduler=scheduler, group=dist.group.WORLD)
    _request_in_a_thread(model, scheduler, device)
    return timeline(cache.stats), torch.cuda.max_memory_allocated(1 - dist.get_rank())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("rule", ["threshold", "speedup"])
def test_an_nccl_only_group_with_requests_in_worker_threads(rule):
    (steps, elsewhere), other = on_ranks(2, _on_own_gpu, RULES[rule], backend="nccl")
    assert other == (steps, elsewhere)
    assert "0" in steps
    assert elsewhere == 0
