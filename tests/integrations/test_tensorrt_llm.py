"""A replay of the calls that TensorRT-LLM makes of cache-dit, against cache-dit and against our translation."""

import os
import subprocess
import sys
from pathlib import Path

import cache_dit as theirs
import pytest
import torch
import torch.distributed as dist

import dbcache.integrations.cache_dit as ours
from tests.adapters.ranks.own_model import STEPS, Layout, Model, drift
from tests.adapters.ranks.world import on_ranks
from tests.integrations.test_cache_dit import assert_same, compare, config, modifier, run, wan
from tests.support import blocks_run

SAMPLE = Path(__file__).parents[1] / "config" / "samples" / "cache_dit.yaml"


def script_with(**hint):
    """Two bare experts, refreshed before each request. A warm-up of one step leaves none to the second."""

    def script(library, pipe):
        experts = [pipe.transformer, pipe.transformer_2]
        adapter = library.BlockAdapter(
            transformer=experts,
            blocks=[expert.blocks for expert in experts],
            forward_pattern=[library.ForwardPattern.Pattern_2] * 2,
            params_modifiers=[modifier(library), modifier(library, max_warmup_steps=1, max_cached_steps=20)],
        )
        cached = library.enable_cache(adapter, cache_config=config(library, 0.9, enable_separate_cfg=False, **hint))
        for counts in ((1, 0), (12, 12), (12, 12)):
            for expert, count in zip(experts, counts, strict=True):
                library.refresh_context(expert, num_inference_steps=count, verbose=False)
            if all(counts):
                yield {"num_inference_steps": 24, "guidance_scale": 1.0}
        library.disable_cache(cached)

    return script


HINTS = [{}, {"force_refresh_step_hint": 5}, {"force_refresh_step_hint": 5, "force_refresh_step_policy": "repeat"}]


@pytest.mark.parametrize("hint", HINTS, ids=["no hint", "once", "repeat"])
def test_its_calls_run_the_same_blocks(hint):
    compare(wan, script_with(**hint))


def _replayed(name):
    return run({"ours": ours, "theirs": theirs}[name], wan, script_with())


@pytest.mark.slow
def test_on_two_ranks_too():
    for got, expected in zip(on_ranks(2, _replayed, "ours"), on_ranks(2, _replayed, "theirs"), strict=True):
        assert_same(got, expected)


@torch.no_grad()
def _sharded_by_the_stack(compiles=False):
    """Only the later tokens move, so a rank that decided alone would leave the other waiting in a collective."""
    model, layout = Model(), Layout(14, dist.group.WORLD if dist.is_initialized() else None)
    blocks = list(model.stack)
    ours.enable_cache(ours.BlockAdapter(transformer=model, blocks=model.stack), config(ours, 0.1))
    if compiles:
        model.stack = torch.nn.ModuleList(torch.compile(block, backend="eager") for block in blocks)
    ours.refresh_context(model, num_inference_steps=STEPS)
    with blocks_run(model, list(model.stack)) as ran:
        for step in range(STEPS):
            x = torch.where(torch.arange(14)[:, None] < 7, drift(0, 14), drift(step, 14))
            model(layout.shard(x), torch.tensor(1 - step / 40), layout)
    return len(ran)


def test_ranks_that_the_stack_shards_decide_as_one_process_does():
    assert on_ranks(2, _sharded_by_the_stack) == [alone := _sharded_by_the_stack()] * 2 and alone < 4 * STEPS


def test_blocks_may_be_compiled_after_enabling():
    assert _sharded_by_the_stack(compiles=True) == _sharded_by_the_stack()


def test_a_worker_finds_dbcache_under_cache_dits_name():
    def python(*arguments, **variables):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | variables)
        return done.stdout.strip(), done.stderr

    folder, _ = python("-m", "dbcache.integrations.cache_dit")
    worker = "import cache_dit; from cache_dit import BlockAdapter; print(cache_dit.__name__)"
    name, log = python("-c", worker, PYTHONPATH=folder, DBCACHE_THRESHOLD="0.1")
    assert name == ours.__name__ and "DBCACHE_THRESHOLD does nothing here" in log


@pytest.mark.parametrize("reset", [False, True])
def test_its_files_load_as_in_cache_dit(reset):
    got, expected = (library.load_configs(str(SAMPLE), reset=reset) for library in (ours, theirs))
    assert list(got) == list(expected) and got["calibrator_config"].taylorseer_order == 2
    assert vars(got["cache_config"]) == vars(expected["cache_config"]) | {"cache_type": "DBCache"}
    flat = {"max_warmup_steps": 3, "residual_diff_threshold": 0.2}
    assert ours.load_options(flat) == {"cache_config": ours.DBCacheConfig(**flat)}
    pytest.raises(TypeError, ours.load_configs, {"parallelism_config": {"ulysses_size": 2}}).match("parallelism_config")
    pytest.raises(TypeError, ours.load_configs, {"max_warmup_step": 3}).match("max_warmup_step")
