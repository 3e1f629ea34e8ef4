"""What only a GPU can show. The kernels' arithmetic on a GPU is in tests/kernels/test_forms.py."""

import gc

import pytest
import torch
import torch.distributed as dist

import dbcache
from dbcache import DBCacheConfig, disable_cache, enable_cache
from dbcache.kernels import combine, probe
from subjects.builders import STEPS, flux, generate, wan_t2v
from subjects.waits import waits_by_step

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

SKIPPING = DBCacheConfig(threshold=0.6, warmup=2, max_consecutive=2)
both_families = pytest.mark.parametrize("builder", [wan_t2v, flux])


def hidden(count=3, shape=(1, 8190, 5120), device="cuda"):
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(count)]


@pytest.mark.parametrize("layout", ["contiguous", "token-slice", "transposed"])
def test_more_than_two_to_the_31_elements(layout):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    batch, tokens, width = 3, 220_000, 5120  # the last sample starts beyond 2^31
    new = {"dtype": torch.bfloat16, "device": "cuda"}
    after = {
        "contiguous": lambda: torch.zeros(batch, tokens, width, **new),
        "token-slice": lambda: torch.zeros(batch, tokens + 16, width, **new)[:, 16:],
        "transposed": lambda: torch.zeros(width, batch, tokens, **new).permute(1, 2, 0),
    }[layout]()
    stored = torch.zeros(batch, tokens, width, **new)
    after[0, 0, 0], after[-1, -1, -1], stored[-1, 5, -2] = 1, 2, 4
    assert probe(after, stored, stored).tolist() == [1 + 2 + 8, 4]
    combine([after, stored], [3, -1], out=stored)
    assert (stored[0, 0, 0], stored[-1, -1, -1], stored[-1, 5, -2]) == (3, 6, -4)
    assert probe(stored, stored, stored).tolist() == [13, 13]


def test_a_large_sum_is_right_and_the_same_on_every_run():
    after, before, stored = hidden()
    sums = torch.stack([probe(after, before, stored) for _ in range(50)])
    exact = [((after - before).double() - stored).abs().sum().item(), stored.double().abs().sum().item()]
    assert (sums == sums[0]).all()
    assert sums[0].tolist() == pytest.approx(exact, rel=1e-6)


def test_no_temporary_of_the_hidden_size():
    after, before, stored = hidden()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    probe(after, before, stored)
    combine([after, before, stored], [1, 0.5, 2], out=stored)
    assert torch.cuda.max_memory_allocated() - start < stored.nbytes / 100


def test_new_weights_neither_compile_nor_wait(monkeypatch):
    triton = pytest.importorskip("triton")
    terms = hidden(shape=(1, 64, 64))
    combine(terms, [0.3, 0.4, 0.5]), probe(*terms)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for weights in ([1, 1, 1], [0, 16, -1], [1.0, 1e-9, 2.5]):
            combine(terms, weights), probe(*terms)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled
    combine(terms * 3, [1] * 9)
    assert len(compiled) == 1, "the hook does see a new kernel"


def test_the_kernels_follow_the_current_stream():
    a, b = hidden(2)
    expected = 2 * a + b
    combine([a, b], [1, 1])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert torch.equal(combine([a.mul_(2), b], [1, 1]), expected)


def test_a_buffer_on_the_host_works_with_tensors_on_the_gpu():
    a, b = hidden(2, (1, 64, 64))
    stored = combine([a, b], [1, -1], out=torch.empty_like(a, device="cpu"))
    assert probe(a, b, stored)[0] == 0
    assert torch.equal(combine([b, stored], [1, 1]), b + (a - b))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    a, b = hidden(2, device="cuda:1")
    stored = combine([a, b], [1, -1])
    assert torch.equal(stored, a - b) and probe(a, b, stored)[0] == 0
    assert torch.cuda.current_device() == 0


def on_gpu(builder, dtype=torch.bfloat16, weights="cuda"):
    pipe, call = builder()
    call = {name: value.to("cuda", dtype) if torch.is_tensor(value) else value for name, value in call.items()}
    return pipe.to(weights, dtype), call


def experts(pipe):
    return [model for name, model in pipe.components.items() if name.startswith("transformer") and model]


def skips(cache):
    return [decision.skipped for decision in cache.stats.decisions]


@both_families
def test_threshold_zero_equals_the_uncached_pipeline(builder):
    pipe, call = on_gpu(builder)
    expected = generate(pipe, call)
    cache = enable_cache(pipe, DBCacheConfig(threshold=0))
    assert torch.equal(generate(pipe, call), expected)
    assert cache.stats.blocks_run == cache.stats.blocks_total > 0


@both_families
@pytest.mark.parametrize("forecast", ["reuse", "taylor"])
def test_the_gpu_decides_as_the_cpu_does(builder, forecast, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    results, decisions, differences = [], [], []
    for pipe, call in (builder(), on_gpu(builder, torch.float32)):
        cache = enable_cache(pipe, SKIPPING.replace(forecast=forecast))
        results.append(generate(pipe, call).cpu())
        decisions.append(skips(cache))
        differences.append([decision.difference or 0 for decision in cache.stats.decisions])
    assert decisions[0] == decisions[1] and any(decisions[0])
    assert differences[1] == pytest.approx(differences[0], rel=1e-3, abs=1e-5)
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-3)


@both_families
@pytest.mark.parametrize("policy", ["dynamic", "static"])
@pytest.mark.parametrize("more", [{}, {"forecast": "taylor"}, {"payback": True}], ids=["reuse", "taylor", "payback"])
def test_only_a_probe_waits_for_the_device_and_only_once(builder, policy, more):
    pipe, call = on_gpu(builder)
    cache = enable_cache(pipe, SKIPPING.replace(mask="110010110001", mask_policy=policy, **more))
    opening, waits = waits_by_step(pipe, call)
    probed = [decision.step for decision in cache.stats.decisions if decision.difference is not None]
    assert any(skips(cache)) and bool(probed) == (policy == "dynamic")
    assert bool(opening) == ("payback" in more)  # it reads the schedule
    waits[1] -= "payback" in more  # checks the first step
    waits[-1] -= "payback" in more  # and asks whether the latent was edited
    assert waits == [probed.count(step) for step in range(STEPS)]


@both_families
@pytest.mark.parametrize(
    "config", [DBCacheConfig(speedup=2), SKIPPING.replace(payback=True)], ids=["speedup", "payback"]
)
def test_the_gpu_steers_as_the_cpu_does(builder, config, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    results, decisions = [], []
    for pipe, call in (builder(), on_gpu(builder, torch.float32)):
        cache = enable_cache(pipe, config)
        results.append(generate(pipe, call).cpu())
        decisions.append(skips(cache))
        assert set(cache.stats.note_codes) <= {"forecast_fell_back"}
    assert decisions[0] == decisions[1] and any(decisions[0])
    torch.testing.assert_close(results[1], results[0], rtol=1e-2, atol=1e-2)


@both_families
def test_a_calibrated_speedup_in_bf16_is_close_and_waits_only_after_the_first_and_last_steps(builder):
    pipe, call = on_gpu(builder)
    expected = generate(pipe, call).float()
    cache = enable_cache(
        pipe, DBCacheConfig(speedup=2, profile=dbcache.calibrate(pipe, [call | {"latents": None}] * 4, speedups=[2]))
    )
    assert waits_by_step(pipe, call)[1] == [0, 1, *[0] * (STEPS - 3), 1]
    assert any(skips(cache))
    assert (generate(pipe, call).float() - expected).norm() < 0.05 * expected.norm()


@both_families
@pytest.mark.parametrize("config", [SKIPPING, DBCacheConfig(speedup=2)], ids=["threshold", "speedup"])
def test_memory_is_free_after_the_request(builder, config):
    pipe, call = on_gpu(builder)
    generate(pipe, call)
    gc.collect()
    idle = torch.cuda.memory_allocated()
    cache = enable_cache(pipe, config)
    gc.disable()  # it must not wait for the collector
    try:
        generate(pipe, call)
        assert cache.stats.bytes_held > 0 and torch.cuda.memory_allocated() == idle
    finally:
        gc.enable()


@both_families
def test_compiled_blocks(builder):
    torch.compiler.reset()
    pipe, call = on_gpu(builder)
    cache = enable_cache(pipe, SKIPPING)
    expected, expected_skips = generate(pipe, call), skips(cache)
    for model in experts(pipe):
        model.compile_repeated_blocks(fullgraph=True)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    result = generate(pipe, call)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert skips(cache) == expected_skips and any(expected_skips)
    assert (result - expected).norm() < 0.05 * expected.norm()


@both_families
@pytest.mark.parametrize("offload", ["model", "sequential", "blocks", "blocks-prefetched", "leaves-prefetched"])
def test_offloading_changes_nothing(builder, offload):
    pipe, call = on_gpu(builder)
    cache = enable_cache(pipe, SKIPPING.replace(bn=1))
    expected, expected_skips = generate(pipe, call), skips(cache)
    pipe, call = on_gpu(builder, weights="cpu")
    cache = enable_cache(pipe, SKIPPING.replace(bn=1))
    if offload in ("model", "sequential"):
        getattr(pipe, f"enable_{offload}_cpu_offload")()
    else:
        grouping = {
            "blocks": {"offload_type": "block_level", "num_blocks_per_group": 2},
            "blocks-prefetched": {
                "offload_type": "block_level",
                "num_blocks_per_group": 1,
                "use_stream": True,
            },
            "leaves-prefetched": {"offload_type": "leaf_level", "use_stream": True},
        }[offload]
        for model in experts(pipe):
            model.enable_group_offload(torch.device("cuda"), **grouping)
    for _ in range(2):  # prefetching learns the order of the layers in its first run
        assert torch.equal(generate(pipe, call), expected)
        assert skips(cache) == expected_skips and any(expected_skips)


def test_an_nccl_group_of_one_rank(tmp_path, monkeypatch):
    pipe, call = on_gpu(wan_t2v)
    enable_cache(pipe, SKIPPING)
    expected = generate(pipe, call)
    disable_cache(pipe)
    reduced, all_reduce = [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda x, **how: (reduced.append(x.device.type), all_reduce(x, **how))[1])
    monkeypatch.setattr(
        "dbcache.adapters.parallel._join", lambda groups, _: tuple(groups)
    )  # a lone rank would make no collective at all
    dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        cache = enable_cache(pipe, SKIPPING, group=dist.group.WORLD)
        assert torch.equal(generate(pipe, call), expected) and any(skips(cache))
    finally:
        dist.destroy_process_group()
    assert reduced == ["cuda" for decision in cache.stats.decisions if decision.difference is not None]
