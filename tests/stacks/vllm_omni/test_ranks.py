"""The engine with worker processes, which meet over gloo. They must do what one rank does."""

import pytest

from tests.stacks.vllm_omni.engine import BLOCKS, start

pytestmark = pytest.mark.stack

STEPS = 12
PADDED = (20, 20)  # 75 tokens
REQUESTS = {
    "threshold": {},
    "speedup": {"settings": {"speedup": 3}},
    "payback": {"settings": {"payback": True}},
    "padded threshold": {"size": PADDED},
    "padded speedup": {"settings": {"speedup": 3}, "size": PADDED},
}
LAYOUTS = {
    "ulysses and hsdp": {"ulysses_degree": 2, "use_hsdp": True, "hsdp_shard_size": 2},
    "tensor": {"tensor_parallel_size": 2},
    "guidance": {"cfg_parallel_size": 2},
}


def run(checkpoint, names, ranks=1, **layout):
    backend = {"cache_backend": "dbcache", "cache_config": {"threshold": 0.4, "warmup": 2}}
    with start(checkpoint("t2v"), ranks=ranks, **backend, **layout) as engine:
        return {name: engine.wan(**REQUESTS[name], num_inference_steps=STEPS) for name in names}


@pytest.fixture(scope="module")
def one_rank(checkpoint):
    return run(checkpoint, REQUESTS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_equal_one(checkpoint, one_rank, layout):
    names = [name for name in REQUESTS if "padded" not in name or "ulysses" in layout]
    results = run(checkpoint, names, 2, **LAYOUTS[layout])
    for name, result in results.items():
        print(f"{name}: blocks {result.blocks} against {one_rank[name].blocks}, {result.error(one_rank[name]):.1e}")
    for name, result in results.items():
        alone = one_rank[name]
        assert alone.blocks < [2 * STEPS * BLOCKS]
        if layout == "guidance":
            assert all(result.blocks) and [sum(result.blocks)] == alone.blocks
        else:
            assert result.blocks == 2 * alone.blocks
        assert result.error(alone) < 1e-4
