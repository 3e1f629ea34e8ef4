"""Every form of the kernels against float64. test_triton.py runs this file again in Triton's interpreter."""

import math
import os
import random
from itertools import product

import pytest
import torch

from dbcache import kernels
from dbcache.kernels import cpu, reference

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
FORMS = ["interpreter"] if INTERPRETED else ["reference", "cpu", "cpu-tiled", pytest.param("gpu", marks=NEEDS_GPU)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# Each makes a tensor of the given shape out of `new`, which makes contiguous ones.
LAYOUTS = {
    "contiguous": lambda new, b, n, d: new(b, n, d),
    "token-slice": lambda new, b, n, d: new(b, n + 7, d)[:, 3 : n + 3],
    "feature-slice": lambda new, b, n, d: new(b, n, 2 * d + 1)[..., 1 : d + 1],
    "every-other": lambda new, b, n, d: new(b, n, 2 * d)[..., ::2],
    "transposed": lambda new, b, n, d: new(b, d, n).mT,
    "tokens-first": lambda new, b, n, d: new(n, b, d).transpose(0, 1),
    "expanded": lambda new, b, n, d: new(1, n, 1).expand(b, n, d),
}
WRITABLE = [name for name in LAYOUTS if name != "expanded"]


class Form:
    """The public functions with one form behind them, and inputs on its device."""

    def __init__(self, name):
        self.device = "cuda" if name == "gpu" else "cpu"
        self.truncates_bf16 = name == "interpreter"
        self.generator = torch.Generator().manual_seed(0)

    def randn(self, shape, dtype=torch.float32, layout=None):
        def new(*size):
            return torch.randn(size, generator=self.generator).to(self.device, dtype)

        return LAYOUTS[layout](new, *shape) if layout else new(*shape)

    def full(self, value, dtype, size=3000):
        return torch.full((size,), value, dtype=dtype, device=self.device)

    def check_probe(self, after, before, previous):
        residual = kernels.combine([after, before], [1, -1], out=torch.empty_like(previous))
        self.check_rounded_once(residual, [after.double(), -before.double()])
        expected = torch.stack([(residual.double() - previous.double()).abs().sum(), previous.double().abs().sum()])
        torch.testing.assert_close(kernels.probe(after, before, previous), expected.float(), rtol=2e-6, atol=0)

    def check_combine(self, terms, weights, out=None):
        parts = [weight * term.double() for term, weight in zip(terms, weights, strict=True)]
        result = kernels.combine(terms, weights, out)
        if out is None:
            assert result.is_contiguous() and result.dtype == terms[0].dtype
            assert all(result is not term for term in terms)
        else:
            assert result is out
        self.check_rounded_once(result, parts)

    def check_rounded_once(self, result, parts):
        exact, limits = sum(parts), torch.finfo(result.dtype)
        step = limits.eps if self.truncates_bf16 and result.dtype == torch.bfloat16 else limits.eps / 2
        fp32_error = (len(parts) + 1) * 2**-24 * sum(part.abs() for part in parts)
        assert result.shape == exact.shape
        assert ((result.double() - exact).abs() <= step * (exact.abs() + limits.tiny) + fp32_error).all()


@pytest.fixture(params=FORMS)
def form(request, monkeypatch):
    if request.param == "cpu-tiled":
        monkeypatch.setattr(cpu, "TILE_PER_THREAD", 1000)
        monkeypatch.setattr(cpu, "MAX_TILE", 1000)
        monkeypatch.setattr(cpu, "HUGE_PAGES_FROM", 1000)
    elif request.param == "reference":
        monkeypatch.setattr(kernels, "cpu", reference)
    elif request.param == "interpreter":
        from dbcache.kernels import gpu

        monkeypatch.setattr(kernels, "cpu", gpu)
    elif request.param == "gpu":
        assert kernels._form_for([torch.ones(1, device="cuda")]).__name__ == "dbcache.kernels.gpu"
    return Form(request.param)


@pytest.mark.parametrize(("dtype", "layout"), list(product(DTYPES, LAYOUTS)), ids=str)
def test_strided_input_beside_a_contiguous_buffer(form, dtype, layout):
    shape = (2, 70, 80)
    after, before = (form.randn(shape, dtype, layout) for _ in range(2))
    stored = form.randn(shape, dtype)
    form.check_probe(after, before, stored)
    form.check_combine([after, before, stored], [1, 0.37, -2.5])


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_shapes_dtypes_layouts_and_weights(form, seed):
    pick = random.Random(seed)
    shape = (pick.choice([1, 2, 3]), pick.choice([1, 2, 33, 70]), pick.choice([1, 5, 16, 129]))

    def tensor(layouts=tuple(LAYOUTS)):
        return form.randn(shape, pick.choice(DTYPES), pick.choice(layouts))

    form.check_probe(tensor(), tensor(), tensor())
    terms = [tensor(WRITABLE) if i == 0 else tensor() for i in range(pick.randint(1, 8))]
    weights = [pick.choice([1, -1, 0.0, pick.uniform(-3, 3)]) for _ in terms]
    form.check_combine(terms, weights, pick.choice([None, terms[0], tensor(WRITABLE)]))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 4), (20_001,), (2, 3, 2, 5, 7)], ids=str)
def test_any_number_of_axes_and_elements(form, shape):
    padded = form.randn([n + 1 for n in shape])[tuple(slice(1, None) for _ in shape)]
    plain = form.randn(shape)
    form.check_probe(padded, plain, form.randn(shape))
    form.check_combine([padded, plain], [0.5, 2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unchanged_input_differs_by_exactly_zero(form, dtype):
    for stored_dtype in DTYPES:
        after, before = form.randn((3, 2000), dtype), form.randn((3, 2000), dtype)
        stored = kernels.combine([after, before], [1, -1], out=form.randn((3, 2000), stored_dtype))
        change, size = kernels.probe(after, before, stored).tolist()
        assert change == 0 and size > 0


@pytest.mark.parametrize(("dtype", "layout"), list(product(DTYPES, ["contiguous", "transposed"])), ids=str)
def test_sum_and_difference_equal_torch_bit_for_bit(form, dtype, layout):
    if form.truncates_bf16 and dtype == torch.bfloat16:
        pytest.skip("the interpreter truncates to bf16, where a GPU rounds")
    a, b = (form.randn((2, 70, 80), dtype, layout) for _ in range(2))
    assert torch.equal(kernels.combine([a, b], [1, 1]), a + b)
    assert torch.equal(kernels.combine([a, b], [1, -1]), a - b)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_out_may_be_any_term(form, dtype):
    for weights in ([1, -1], [1, 0.3], [0.7, 0.3, -1.1]):
        for index in range(len(weights)):
            terms = [form.randn((2, 3000), dtype) for _ in weights]
            form.check_combine(terms, weights, terms[index])


def test_nothing_around_a_strided_out_is_written(form):
    whole = torch.zeros(3, 50, 90, device=form.device)
    out = whole[1:, 5:45, 3:83]
    kernels.combine([torch.ones_like(out)] * 3, [1, 1, 1], out)
    assert (out == 3).all() and whole.sum() == 3 * out.numel()


def test_fp16_does_not_overflow_on_the_way(form):
    large, zero = form.full(60_000, torch.float16), form.full(0, torch.float16)
    assert kernels.probe(large, zero, -large).tolist() == pytest.approx([3000 * 120_000, 3000 * 60_000], rel=1e-6)
    assert torch.equal(kernels.combine([large, large, large], [1, 2, -2]), large)


def test_sums_keep_more_digits_than_bf16_has(form):
    ones, tiny = form.full(1, torch.bfloat16, 4099), form.full(2**-10, torch.bfloat16, 4099)
    assert kernels.probe(ones, 0 * ones, tiny).tolist() == [4099 * (1 - 2**-10), 4099 * 2**-10]


@pytest.mark.filterwarnings("ignore:invalid value")  # from the interpreter's numpy
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_and_infinity_reach_the_result(form, dtype):
    for bad, index in product([math.nan, math.inf, -math.inf], range(3)):
        tensors = [form.randn((5000,), dtype) for _ in range(3)]
        tensors[index][-1] = bad
        change, size = kernels.probe(*tensors).tolist()
        assert math.isnan(change) if math.isnan(bad) else change == math.inf
        assert math.isfinite(size) == (index != 2)
        assert kernels.combine(tensors, [1, 0.0, -2]).isfinite().tolist() == [True] * 4999 + [False]


def test_the_sum_is_the_same_on_every_run_and_the_input_untouched(form):
    tensors = [form.randn((3, 7001)) for _ in range(3)]
    copies = [tensor.clone() for tensor in tensors]
    assert len({tuple(kernels.probe(*tensors).tolist()) for _ in range(5)}) == 1
    kernels.combine(tensors, [2, 3, 4])
    assert all(map(torch.equal, tensors, copies))


@pytest.mark.parametrize(("made_inside", "used_inside"), list(product([True, False], repeat=2)))
def test_inference_mode_on_or_off(form, made_inside, used_inside):
    with torch.inference_mode(made_inside):
        a, b = form.randn((2, 3000), torch.bfloat16), form.randn((2, 3000), torch.bfloat16)
        stored = kernels.combine([a, b], [1, -1])
    with torch.inference_mode(used_inside):
        form.check_probe(b, a, stored)
        form.check_combine([a, b, stored], [1, 0.5, 2], stored)
        kernels.combine([a, b], [1, 1]).mul_(2)  # a later block may write into it
