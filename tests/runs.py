"""What a run gives and costs, so that a feature can be held to a pipeline that lacks it."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from diffusers.hooks import apply_group_offloading

from dbcache import enable_cache
from subjects.builders import generate
from tests.support import RULES, blocks_run

# Payback skips as the threshold rule does, so its copy of each test can wait for the long run.
each_rule = pytest.mark.parametrize(
    "config",
    [pytest.param(config, id=name, marks=[pytest.mark.slow] * (name == "payback")) for name, config in RULES.items()],
)


@dataclass
class Run:
    output: torch.Tensor
    blocks: int  # counted from outside the cache

    def __eq__(self, other):
        return self.blocks == other.blocks and torch.equal(self.output, other.output)


def run(pipe, call):
    with blocks_run(pipe) as ran:
        return Run(generate(pipe, call), len(ran))


def offload_groups(model, **options):
    """diffusers 0.37 asks for the accelerator even where there is none."""
    with mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")):
        apply_group_offloading(model, "cpu", **options)


def cached_run(build, config, **changes):
    """Of a fresh pipeline. It must have skipped blocks, or being equal to it would prove nothing."""
    pipe, call = build()
    cache = enable_cache(pipe, config)
    result = run(pipe, call | changes)
    assert result.blocks == cache.stats.blocks_run < 0.8 * cache.stats.blocks_total
    return result
