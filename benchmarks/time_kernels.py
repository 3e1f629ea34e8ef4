"""The two kernels, beside the plain torch operations that they replace. `make timings` runs it."""

import pytest
import torch

from benchmarks.free_model import activations
from benchmarks.timed import CALLS, DEVICE, DTYPES, HIDDEN, measure
from dbcache import kernels

FORMS = {"dbcache": kernels, "plain": kernels.reference}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_probe(benchmark, dtype, form):
    tensors = activations(HIDDEN, DTYPES[dtype], DEVICE, count=3)
    sums = measure(benchmark, f"probe, {dtype}", form, lambda: FORMS[form].probe(*tensors), calls=CALLS)
    torch.testing.assert_close(sums, kernels.reference.probe(*tensors), rtol=1e-3, atol=0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_combine(benchmark, dtype, form):
    *terms, out = activations(HIDDEN, DTYPES[dtype], DEVICE, count=3)
    measure(benchmark, f"combine, {dtype}", form, lambda: FORMS[form].combine(terms, [1, -1], out), calls=CALLS)
    assert torch.equal(out, terms[0] - terms[1])
