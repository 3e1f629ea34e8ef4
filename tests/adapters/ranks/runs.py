"""One cached run as seen from outside, and what must be equal between runs."""

import functools
import statistics
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
from diffusers import ContextParallelConfig, FluxPipeline, WanImageToVideoPipeline, WanPipeline  # noqa: F401
from diffusers.models import attention_dispatch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from dbcache import DBCacheConfig, enable_cache
from dbcache.adapters.models import find_blocks, find_experts
from dbcache.bench import ulysses
from dbcache.stats import Reason, Stats
from subjects import builders
from subjects.weights import noise
from tests.adapters.ranks.world import on_ranks
from tests.support import blocks_run


@dataclass
class Run:
    output: torch.Tensor
    stats: Stats
    blocks: int  # that really ran

    @property
    def votes(self):
        """How many decisions needed the probe."""
        probed = (Reason.SIMILAR, Reason.CHANGED, Reason.NOT_FINITE)
        return sum(decision.reason in probed for decision in self.stats.decisions)


def observe(pipe, call, cache):
    with blocks_run(pipe) as ran:
        return Run(builders.generate(pipe, call), cache.stats, len(ran))


def run(build, config, split=None):
    """Build a pipeline, cache it, split it over the ranks if told how, and call it."""
    pipe, call = build()
    cache = enable_cache(pipe, config)
    if split:
        split(pipe)
    return observe(pipe, call, cache)


def refusal(action):
    """The type and the words of the error that `action()` raises."""
    with pytest.raises((ValueError, RuntimeError)) as error:
        action()
    return error.type, str(error.value)


def assert_as_alone(runs, alone, *, probed=True):
    """The promise. With `probed`, the threshold must have decided both ways, or a wrong sum might not show."""
    assert alone.blocks < alone.stats.blocks_total, alone.stats
    if probed:
        assert {Reason.SIMILAR, Reason.CHANGED} <= {d.reason for d in alone.stats.decisions}, differences(alone)
    assert_alike(runs)
    assert choices(runs[0]) == choices(alone)
    assert differences(runs[0]) == pytest.approx(differences(alone), rel=1e-4)
    for each in runs:
        assert each.blocks == alone.blocks
        torch.testing.assert_close(each.output, alone.output, atol=1e-4, rtol=0)


def assert_alike(runs):
    """All ranks have the very same stats, but for the time and the bytes held, and the stats are true."""
    for each in runs:
        assert replace(each.stats, bytes_held=0) == replace(runs[0].stats, bytes_held=0)
        assert each.blocks == each.stats.blocks_run


def choices(run):
    return [(d.step, d.expert, d.branch, d.skipped, d.reason) for d in run.stats.decisions]


def differences(run):
    return [d.difference for d in run.stats.decisions if d.difference is not None]


def mesh(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def even(pipe):
    ulysses.shard(pipe, dist.get_world_size(), uneven=False)


def uneven(pipe):
    ulysses.shard(pipe, dist.get_world_size(), uneven=True)


def ring(pipe, ulysses_degree=1):
    """diffusers' own ring. Its CPU attention gives no log-sum-exp, so torch's kernel that does stands in."""

    def attend(ctx, query, key, value, *_, **__):
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads_first)
        return output.transpose(1, 2), lse.transpose(1, 2)

    attention_dispatch._native_attention_forward_op = attend  # this process ends with the test
    degrees = {"ring_degree": dist.get_world_size() // ulysses_degree, "ulysses_degree": ulysses_degree}
    for model in find_experts(pipe).values():
        parallelize(model, ContextParallelConfig(**degrees))


def parallelize(model, config):
    with mock.patch("torch.accelerator.device_count", return_value=1):
        model.enable_parallelism(config=config)


def fsdp(pipe, over=None, **options):
    over = over or mesh(shard=dist.get_world_size())
    for model in find_experts(pipe).values():
        for module in (*find_blocks(model), model):
            fully_shard(module, mesh=over, **options)


@dataclass(frozen=True)
class Collective:
    name: str
    ranks: int | None
    numbers: int


@contextmanager
def collectives():
    """Yields a list of every collective that reaches torch's dispatcher, whoever makes it."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__.strip("_")
            if "c10d" in op.namespace and name not in ("wait_tensor", "wrap_tensor_autograd"):
                groups = [dist.ProcessGroup.unbox(a) for a in args if "ProcessGroup" in _script_type(a)]
                first = torch.utils._pytree.tree_leaves(args)[0]
                seen.append(Collective(name, groups[0].size() if groups else None, first.numel()))
            return op(*args, **kwargs or {})

    with Watch():
        yield seen


def _script_type(value):
    return str(value._type()) if isinstance(value, torch.ScriptObject) else ""


@functools.cache
def telling_config(build):
    """A threshold that this pipeline's differences cross both ways: half again its median step."""
    measured = run(build, DBCacheConfig(threshold=1e-9, warmup=1))
    threshold = 1.5 * statistics.median(differences(measured))
    return DBCacheConfig(threshold=threshold, warmup=1, max_consecutive=None)


def check(size, build, split, **changes):
    """Run on `size` ranks and alone, hold the one to the other, and return both."""
    config = telling_config(build).replace(**changes)
    runs, alone = on_ranks(size, run, build, config, split), run(build, config)
    assert_as_alone(runs, alone)
    return runs, alone


def wan():
    """Both experts, 12 tokens."""
    pipe, call = builders.wan_t2v(layers=3)
    return pipe, call | {"width": 48, "latents": noise(1, 16, 2, 4, 6)}
