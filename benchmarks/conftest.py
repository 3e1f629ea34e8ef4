"""`pytest benchmarks` times the cache beside its baselines, asserts the targets, and prints the ratios."""

import gc
import statistics
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from benchmarks.figures import Figure, Figures

FIGURES = Figures()
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def pytest_addoption(parser):
    parser.addoption("--figures-json", type=Path, help="write the ratios to this file")
    parser.addoption("--update-docs", action="store_true", help="rewrite the tables in docs/kernels.md")


def pytest_terminal_summary(terminalreporter, config):
    for device in FIGURES.by_device:
        terminalreporter.section("ratios")
        terminalreporter.write_line(FIGURES.table(device))
    if path := config.getoption("--figures-json", None):
        FIGURES.write_json(path)
    if config.getoption("--update-docs", False):
        FIGURES.update_page(config.rootpath / "docs" / "kernels.md")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    with torch.no_grad():
        yield request.param
    gc.collect()  # cache-dit's hooks hold their tensors in cycles


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture
def hidden_shape(device):
    """Wan2.2 A14B with 81 frames: all of 720p on a GPU, and one of four ranks' share of 480p on CPU."""
    return (1, 75_600 if device == "cuda" else 8_190, 5_120)


@pytest.fixture
def calls(device):
    """Calls in a row for each timing. On a GPU, a single one is too short to time."""
    return 10 if device == "cuda" else 1


@pytest.fixture
def race(benchmark, device):
    """Time `ours` and the baselines in turns, after a warm-up, and return their median seconds a call."""

    def run(rounds, ours, calls=1, **baselines):
        seconds = defaultdict(list)

        def timed(name, function):
            start = time.perf_counter()
            for _ in range(calls):
                function()
            if device == "cuda":
                torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)

        def time_baselines():
            for name, function in baselines.items():
                timed(name, function)

        benchmark.pedantic(lambda: timed("ours", ours), setup=time_baselines, rounds=rounds, warmup_rounds=1)
        return {name: statistics.median(times[-rounds:]) for name, times in seconds.items()}

    return run


@pytest.fixture
def report(device):
    """Put figures in the summary, and then fail if any misses its target."""

    def add(*figures: Figure):
        FIGURES.by_device.setdefault(device, []).extend(figures)
        assert [figure for figure in figures if not figure.met] == []

    return add
