"""What only a GPU can show. The kernels' arithmetic on a GPU is in tests/kernels/test_forms.py."""

import pytest
import torch

from dbcache.kernels import combine, probe

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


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
