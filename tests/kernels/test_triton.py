"""The Triton kernels without a GPU. Triton picks its mode on import, so each check has its own process."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import slow

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")


def run_module(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize(
    ("checks", "least"), [("exactly_zero or out_may_be or nan_and", 9), slow("", 61)], ids=["some", "all"]
)
def test_the_kernels_pass_the_checks_in_the_interpreter(checks, least):
    output = run_module("pytest", "-v", "-k", checks, "tests/kernels/test_forms.py", TRITON_INTERPRET="1")
    assert len(re.findall(r"\[interpreter.* PASSED", output)) >= least


@pytest.mark.slow
def test_the_kernels_compile_for_sm_80_sm_90_and_gfx942(tmp_path):
    output = run_module("tests.kernels.compile_ahead", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    compiled = set(re.findall(r"compiled _(\w+)_kernel for (\w+)", output))
    assert compiled == {(kernel, arch) for kernel in ("probe", "combine") for arch in ("80", "90", "gfx942")}
