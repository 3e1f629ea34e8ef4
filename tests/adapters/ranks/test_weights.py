"""Sharded weights: tensor parallelism, FSDP and HSDP, alone and with Ulysses."""

from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, FlowMatchEulerDiscreteScheduler, ParallelConfig, TensorParallelConfig
from packaging.version import Version
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.bench import ulysses
from subjects import builders
from subjects.weights import noise
from tests.adapters.ranks import own_model
from tests.adapters.ranks.runs import (
    Run,
    assert_alike,
    assert_as_alone,
    check,
    choices,
    collectives,
    differences,
    even,
    fsdp,
    mesh,
    observe,
    parallelize,
    refusal,
    run,
    telling_config,
    wan,
)
from tests.adapters.ranks.world import on_ranks
from tests.runs import offload_groups
from tests.support import ALWAYS, Toy, blocks_run, sample, slow

SINCE_0_44 = Version(diffusers.__version__).release >= (0, 44)


def _diffusers_tensor_parallel(pipe):
    with mock.patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ("cpu",)):
        parallelize(pipe.transformer, TensorParallelConfig(mesh=mesh(tensor=2)))


def _dtensor_parallel(pipe):
    over = mesh(tensor=2)
    for block in (*pipe.transformer.blocks, *pipe.transformer_2.blocks):
        parallelize_module(block.ffn, over, {"net.0.proj": ColwiseParallel(), "net.2": RowwiseParallel()})


def _fsdp_that_prefetches(pipe):
    """The last block that runs starts to gather the weights of one that is then skipped."""
    fsdp(pipe)
    blocks = [*pipe.transformer.transformer_blocks, *pipe.transformer.single_transformer_blocks]
    for position, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[position + 1 : position + 2])


def _ulysses_and_fsdp_on_the_same_ranks(pipe):
    even(pipe)
    fsdp(pipe)


@pytest.mark.parametrize(
    ("build", "split"),
    [
        (builders.flux, _diffusers_tensor_parallel),
        slow(wan, _dtensor_parallel),
        (builders.flux, _fsdp_that_prefetches),
        slow(builders.flux, _ulysses_and_fsdp_on_the_same_ranks),
    ],
)
def test_one_sample_gives_the_result_of_one_process(build, split):
    check(2, build, split)


def _refusal(build, split):
    with pytest.raises(ValueError, match="disagree on threshold"):
        run(build, {"threshold": 0.1 + dist.get_rank() / 10}, split)


@pytest.mark.parametrize(("build", "split"), [(builders.flux, _diffusers_tensor_parallel), (wan, _dtensor_parallel)])
def test_the_tensor_parallel_group_is_found(build, split):
    """Its ranks hold the same activations, so equal results alone would not show that."""
    on_ranks(2, _refusal, build, split)


def _diffusers_refusals():
    pipe, call = builders.flux()
    _diffusers_tensor_parallel(pipe)
    attempts = [
        lambda: even(pipe),
        lambda: pipe.enable_model_cpu_offload(device="cpu"),
        lambda: pipe.enable_sequential_cpu_offload(device="cpu"),
    ]
    plain = [refusal(attempt) for attempt in attempts]
    cache = enable_cache(pipe, ALWAYS)
    return plain, [refusal(attempt) for attempt in attempts], observe(pipe, call, cache)


def test_diffusers_refuses_ulysses_and_offloading_after_its_tensor_parallelism_with_the_cache_as_without():
    plain, cached, runs = zip(*on_ranks(2, _diffusers_refusals), strict=True)
    assert cached == plain
    assert all("parallel" in words.lower() for _, words in cached[0])
    assert_as_alone(runs, run(builders.flux, ALWAYS), probed=False)


def _diffusers_tensor_by_ulysses(pipe):
    config = ParallelConfig(
        context_parallel_config=ContextParallelConfig(ulysses_degree=2),
        tensor_parallel_config=TensorParallelConfig(tp_degree=2),
    )
    with mock.patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ("cpu",)):
        parallelize(pipe.transformer, config)


def _four_heads():
    return builders.flux(heads=4)


@pytest.mark.skipif(not SINCE_0_44, reason="older releases refuse the pair")
def test_diffusers_tensor_parallelism_and_ulysses_in_one_config_give_the_result_of_one_process():
    check(4, _four_heads, _diffusers_tensor_by_ulysses)


def _tensor_by_ulysses(offload, pipe):
    """torch's own tensor parallelism, which diffusers does not refuse."""
    grid = mesh(tensor=2, ring=1, ulysses=2)
    ulysses.shard(pipe, 2, mesh=grid, uneven=False)
    for model in (pipe.transformer, pipe.transformer_2):
        for block in model.blocks:
            parallelize_module(block.ffn, grid["tensor"], {"net.0.proj": ColwiseParallel(), "net.2": RowwiseParallel()})
        if offload == "groups":
            offload_groups(model, num_blocks_per_group=1)
    if offload == "model":
        pipe.enable_model_cpu_offload(device="cpu")


NO_DTENSOR_GROUPS = pytest.mark.xfail(
    SINCE_0_44, reason="diffusers' group offloading cannot move a DTensor", raises=AssertionError, strict=True
)


@pytest.mark.parametrize("offload", [pytest.param("groups", marks=NO_DTENSOR_GROUPS), "model"])
def test_tensor_parallelism_with_ulysses_and_offloading_gives_the_result_of_one_process(offload):
    check(4, wan, partial(_tensor_by_ulysses, offload))


def _offloaded_with_no_cache():
    pipe, call = wan()
    _dtensor_parallel(pipe)
    offload_groups(pipe.transformer, num_blocks_per_group=1)
    with pytest.raises(AttributeError, match="'DeviceMesh' object has no attribute 'to'"):
        pipe(**call)


@pytest.mark.skipif(not SINCE_0_44, reason="older releases can offload it")
def test_group_offloading_of_a_dtensor_fails_with_no_cache_too():
    on_ranks(2, _offloaded_with_no_cache)


def flux_samples(*seeds):
    """A batch with a sample for each seed. A higher seed is a sample that changes more."""
    pipe, call = builders.flux()
    batch = {name: torch.cat([call[name]] * len(seeds)) for name in ("prompt_embeds", "pooled_prompt_embeds")}
    latents = torch.cat([noise(1, 16, 16, seed=seed) / (1 + 3 * seed) for seed in seeds])
    return pipe, call | batch | {"latents": latents}


BOTH = partial(flux_samples, 0, 1)


def assert_as_one_batch(runs, config):
    batch = run(BOTH, config)
    assert_alike(runs)
    assert choices(runs[0]) == choices(batch)
    assert differences(runs[0]) == pytest.approx(differences(batch), rel=1e-4)
    torch.testing.assert_close(torch.cat([each.output for each in runs]), batch.output, atol=1e-4, rtol=0)
    apart = [choices(run(partial(flux_samples, seed), config)) for seed in (0, 1)]
    assert apart[0] != apart[1]  # left to themselves, the ranks would hang


def _own_sample(config, cache_first, bare, options):
    pipe, call = flux_samples(dist.get_rank())
    target, clock = (pipe.transformer, {"scheduler": pipe.scheduler}) if bare else (pipe, {})
    if not cache_first:
        fsdp(pipe, **options)
    cache = enable_cache(target, config, **clock)
    if cache_first:
        fsdp(pipe, **options)
    requests = [observe(pipe, call, cache) for _ in range(2)]
    disable_cache(target)
    return *requests, observe(pipe, call, cache)


@pytest.mark.parametrize(
    ("cache_first", "bare", "options"),
    [
        slow(True, False, {}),
        (True, True, {}),
        slow(False, True, {}),
        slow(False, False, {"reshard_after_forward": False}),
    ],
)
def test_fsdp_ranks_with_their_own_samples_skip_as_one_batch(cache_first, bare, options):
    config = telling_config(BOTH)
    first, second, disabled = zip(*on_ranks(2, _own_sample, config, cache_first, bare, options), strict=True)
    assert_as_one_batch(first, config)
    assert_as_one_batch(second, config)
    uncached = run(BOTH, {"enabled": False})
    assert [each.blocks for each in disabled] == [uncached.blocks] * 2
    torch.testing.assert_close(torch.cat([r.output for r in disabled]), uncached.output, atol=1e-4, rtol=0)


def _first_fsdp(config):
    model = own_model.Model().requires_grad_(False)
    policy = ModuleWrapPolicy([own_model.Block])
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    return own_model.serve(config, model=model, group=None, inputs=partial(_drifts_on, dist.get_rank()))


def _drifts_on(rank, step, tokens):
    return own_model.drift(step * rank, tokens)


def test_the_first_fsdp():
    runs = on_ranks(2, _first_fsdp, DBCacheConfig(threshold=0.06, warmup=1, max_consecutive=None))
    assert_alike(runs)
    assert 0 < sum(d.skipped for d in runs[0].stats.decisions) < runs[0].votes


def _hsdp(config):
    grid = mesh(replica=2, shard=2)
    pipe, call = flux_samples(grid["shard"].get_local_rank())
    fsdp(pipe, grid)
    cache = enable_cache(pipe, config)
    if grid["replica"].get_local_rank() == 1:  # a request that the other replica does not have
        with cache.override(threshold=1):
            pipe(**call | {"num_inference_steps": 3})
    return observe(pipe, call, cache)


@pytest.mark.slow
def test_hsdp_replicas_are_left_alone():
    config = telling_config(BOTH)
    runs = on_ranks(4, _hsdp, config)
    assert_as_one_batch(runs[:2], config)
    assert_as_one_batch(runs[2:], config)


def _mesh_of_2_by_2(config, extra_group):
    """Ranks 0 to 3 split two samples and the weights. A fifth rank, if there is one, serves nothing."""
    axes = ("shard", "ring", "ulysses")
    grid = dist.DeviceMesh("cpu", torch.arange(4).view(2, 1, 2), mesh_dim_names=axes)
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    if extra_group:
        dist.new_group([0])
    if dist.get_rank() == 4:
        return None
    model = own_model.Model()
    for block in model.stack:
        dist.fsdp.fully_shard(block, mesh=grid["shard"])
    with collectives() as seen:
        result = own_model.serve(config, model=model, group=pairs[dist.get_rank() // 2])
    return result, [each.ranks for each in seen if each.name == "allreduce"]


@pytest.mark.slow
@pytest.mark.parametrize(("extra_group", "sums"), [(False, [4]), (True, [2, 2])])
def test_two_axes_within_a_larger_world_need_no_other_rank(extra_group, sums):
    """Ranks that belong to unequal numbers of groups cannot make another, so they sum over each axis in turn."""
    config = DBCacheConfig(threshold=0.1, warmup=1)
    results = on_ranks(5, _mesh_of_2_by_2, config, extra_group)[:4]
    runs = [result for result, _ in results]
    assert_as_alone(own_model.assembled(runs[:2]) + own_model.assembled(runs[2:]), own_model.serve(config))
    assert [seen for _, seen in results] == [sums * runs[0].votes] * 4


def _ulysses_by_fsdp(config):
    grid = mesh(shard=2, ring=1, ulysses=2)
    pipe, call = flux_samples(grid["shard"].get_local_rank())
    ulysses.shard(pipe, 2, mesh=grid, uneven=False)
    fsdp(pipe, grid["shard"])
    with collectives() as seen:
        result = observe(pipe, call, enable_cache(pipe, config))
    return result, [each.ranks for each in seen if each.name == "allreduce"]


@pytest.mark.slow
def test_ulysses_by_fsdp_makes_one_sum_over_all_four_ranks():
    config = telling_config(BOTH)
    runs, sums = zip(*on_ranks(4, _ulysses_by_fsdp, config), strict=True)
    assert_alike(runs)
    assert_as_one_batch(runs[::2], config)
    assert list(sums) == [[4] * runs[0].votes] * 4


class _Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, time):
        return x + self.down(torch.tanh(self.up(x) + time))


def _sequence_parallel(config, placement):
    """What flows between the blocks is a DTensor, not a rank's plain part of it."""
    model, scheduler = Toy(_Mlp), FlowMatchEulerDiscreteScheduler()
    if placement is not None:
        over = mesh(tensor=2)
        for block in model.blocks:
            down = RowwiseParallel(output_layouts=placement, use_local_output=False)
            parallelize_module(block, over, {"up": ColwiseParallel(input_layouts=placement), "down": down})
        model.register_forward_pre_hook(lambda _, args: (distribute_tensor(args[0], over, [placement]), args[1]))
        model.register_forward_hook(lambda _, args, output: output.full_tensor())
    cache = enable_cache(model, config, scheduler=scheduler)
    with blocks_run(model) as ran:
        return Run(sample(model, scheduler, x=noise(1, 6, 8)), cache.stats, len(ran))


@pytest.mark.parametrize("placement", [Shard(1), Replicate()])
def test_activations_that_are_dtensors(placement):
    config = DBCacheConfig(threshold=0.2, warmup=1, max_consecutive=None)
    runs, alone = on_ranks(2, _sequence_parallel, config, placement), _sequence_parallel(config, None)
    assert_as_alone(runs, alone)
    assert runs[0].stats.bytes_held == alone.stats.bytes_held / (2 if placement.is_shard() else 1)
