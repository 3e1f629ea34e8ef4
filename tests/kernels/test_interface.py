"""Which form runs, what it refuses, and what it allocates."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dbcache import kernels
from dbcache.kernels import combine, cpu, probe, reference
from dbcache.kernels.layout import merge_axes


def randn(*shape, dtype=torch.float32, count=3):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=generator) for _ in range(count)]


class NewBytes(TorchDispatchMode):
    """Adds up the memory that torch operations return and were not given."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in (*args, *(kwargs or {}).values()) if torch.is_tensor(x)}
        if torch.is_tensor(result) and result.untyped_storage().data_ptr() not in given:
            self.total += result.untyped_storage().nbytes()
        return result


@pytest.mark.parametrize("dtypes", [("float32",) * 3, ("bfloat16",) * 3, ("float16", "float32", "bfloat16")])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_temporary_grows_with_the_input(monkeypatch, dtypes, transposed):
    monkeypatch.setattr(cpu, "TILE_PER_THREAD", 1 << 14)
    monkeypatch.setattr(cpu, "MAX_TILE", 1 << 14)
    a, b, stored = (torch.ones(1024, 1024, dtype=getattr(torch, dtype)) for dtype in dtypes)
    a = a.mT if transposed else a
    # The profiler also sees the copies that an operation makes inside itself.
    with torch.profiler.profile(profile_memory=True) as profile:
        probe(a, b, stored)
        combine([a, b], [1, -1], out=stored)
        combine([a, b, stored], [1, 0.5, 2], out=stored)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 4 << 14
    with NewBytes() as new:
        probe(a, b, stored)
    assert 0 < new.total < stored.nbytes / 8


def test_a_hidden_size_input_with_the_real_tiles():
    a, b, stored = randn(2, 1201, 1000, dtype=torch.bfloat16)
    torch.testing.assert_close(probe(a, b, stored), reference.probe(a, b, stored), rtol=2e-6, atol=0)
    result = combine([a, b], [1, 1])
    assert result.nbytes >= cpu.HUGE_PAGES_FROM and result.data_ptr() % 64 == 0
    assert torch.equal(result, a + b)


def test_threads_share_nothing():
    inputs = [[tensor * scale for tensor in randn(600_000, dtype=torch.bfloat16)] for scale in range(1, 5)]

    def work(tensors):
        return probe(*tensors), combine(tensors, [1, 0.3, -2])

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, inputs * 3)), list(map(work, inputs)) * 3)


def test_float64_keeps_its_precision():
    one = torch.ones(8, dtype=torch.float64)
    assert torch.equal(combine([one + 2**-40, one], [1, -1]), one * 2**-40)
    assert probe(one + 2**-40, one, 0 * one).tolist() == [8 * 2**-40, 0]


def test_the_meta_device_at_full_size():
    hidden = torch.empty(1, 75_600, 5120, dtype=torch.bfloat16, device="meta")
    sums, result = probe(hidden, hidden, hidden), combine([hidden, hidden], [1, 1])
    assert (sums.shape, sums.dtype, sums.is_meta) == ((2,), torch.float32, True)
    assert (result.shape, result.dtype, result.is_meta) == (hidden.shape, hidden.dtype, True)


def test_the_default_device_and_dtype_do_not_matter():
    tensors = randn(600_000, dtype=torch.bfloat16)
    expected = probe(*tensors), combine(tensors, [1, 2, 3])
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            actual = probe(*tensors), combine(tensors, [1, 2, 3])
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    a, b, _ = randn(4, 8)
    result = combine([a.as_subclass(Tagged), b], [1, -1])
    assert type(result) is Tagged and torch.equal(result, a - b)


def test_a_new_result_has_a_gradient_but_a_buffer_holds_no_graph():
    a, b, stored = randn(4, 8)
    a.requires_grad_()
    assert not combine([a, b], [1, -1], out=stored).requires_grad
    assert not probe(a, b, stored).requires_grad
    combine([a, stored], [3, 1]).sum().backward()
    assert (a.grad == 3).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: probe(x, x, x[:1]), r"one shape: got \(4, 8\) and \(1, 8\)"),
        (lambda x: combine([x], [1], out=x.mT), "one shape"),
        (lambda x: combine([x, x], [1]), "a weight for each: got 2 and 1"),
        (lambda x: combine([], []), "needs a term"),
        (lambda x: combine([x], [1], out=x[:1].expand(4, 8)), "expanded"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 8))


def test_axes_merge_as_far_as_all_tensors_allow():
    plain, transposed = torch.empty(2, 3, 1, 4), torch.empty(2, 4, 1, 3).transpose(1, 3)
    assert merge_axes([plain, plain]) == ((24,), ((1,), (1,)))
    assert merge_axes([transposed, transposed]) == ((24,), ((1,), (1,)))
    assert merge_axes([plain, torch.empty(2, 5, 1, 4)[:, 2:]]) == ((2, 12), ((12, 1), (20, 1)))
    assert merge_axes([plain, transposed]) == ((2, 3, 4), ((12, 4, 1), (12, 1, 3)))


def test_without_triton_a_gpu_gets_the_reference_and_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "dbcache.kernels.gpu", raising=False)
    monkeypatch.delattr(kernels, "gpu", raising=False)
    kernels._gpu_form.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        forms = [kernels._gpu_form(torch.device("cuda", index)) for index in (0, 0, 1)]
    kernels._gpu_form.cache_clear()
    assert forms == [reference] * 3
    assert len(caught) == 1 and "ModuleNotFoundError" in str(caught[0].message)


def test_the_cpu_form_does_not_import_triton():
    code = (
        "import sys, torch; sys.modules['triton'] = None; from dbcache.kernels import probe;"
        "x = torch.ones(4); assert probe(x, x, x).tolist() == [4, 4];"
        "assert 'dbcache.kernels.gpu' not in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", code], check=True)
