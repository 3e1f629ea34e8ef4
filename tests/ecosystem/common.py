"""What a run gives and costs, so that a feature can be held to a pipeline that lacks it."""

from dataclasses import dataclass

import torch

from dbcache import enable_cache
from tests.pipelines.builders import generate
from tests.support import blocks_run


@dataclass
class Run:
    output: torch.Tensor
    blocks: int  # counted from outside the cache

    def __eq__(self, other):
        return self.blocks == other.blocks and torch.equal(self.output, other.output)


def run(pipe, call):
    with blocks_run(pipe) as ran:
        return Run(generate(pipe, call), len(ran))


def cached_run(build, config, **changes):
    """Of a fresh pipeline. It must have skipped blocks, or being equal to it would prove nothing."""
    pipe, call = build()
    cache = enable_cache(pipe, config)
    result = run(pipe, call | changes)
    assert result.blocks == cache.stats.blocks_run < 0.8 * cache.stats.blocks_total
    return result
