"""The throughput of vLLM-Omni on 8 concurrent requests, with and without step execution and a cache.

`make bench-step-execution` runs it in vLLM-Omni's environment, on a small Qwen-Image. It takes any other:

    python -m benchmarks.step_execution Qwen/Qwen-Image --size 1024 --dtype bfloat16
"""

import argparse
import time
from typing import NamedTuple

import torch

from benchmarks.pages import DOCS, markdown, rewrite
from dbcache.bench.store import processor

REQUESTS = 8
STEPS = 24
ROUNDS = 3
TARGET = 2.7  # for speedup=3, over uncached step execution


class Server(NamedTuple):
    step_execution: bool
    cache: str
    cache_backend: str = "none"
    cache_config: dict | None = None


class Seconds(NamedTuple):
    wall_clock: float
    processor: float  # of this process, which holds the worker. Other programs hardly change it


BASELINE = Server(True, "none")
OURS = Server(True, "dbcache, `speedup=3`", "dbcache", {"speedup": 3})
# As dbcache here, it computes one step in three. That takes a threshold that never stops a skip.
ONE_IN_THREE = {"max_warmup_steps": 1, "max_continuous_cached_steps": 2, "residual_diff_threshold": 0.99}
SERVERS = [
    BASELINE,
    OURS,
    Server(False, "none"),
    Server(False, "cache-dit, its defaults", "cache_dit"),
    Server(False, "cache-dit, one step in three", "cache_dit", ONE_IN_THREE),
    OURS._replace(step_execution=False),
]


def seconds_for_all(server, options):
    """Without step execution the stack still batches requests, if they arrive together and have as many steps."""
    from vllm_omni import Omni
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    def generate(steps):
        prompts = [{"prompt": f"a picture of {count} cats"} for count in range(REQUESTS)]
        params = OmniDiffusionSamplingParams(height=options.size, width=options.size, num_inference_steps=steps, seed=0)
        began = Seconds(time.perf_counter(), time.process_time())
        outputs = omni.generate(prompts, params, use_tqdm=False)
        assert all(output.images for output in outputs)
        return Seconds(time.perf_counter() - began.wall_clock, time.process_time() - began.processor)

    omni = Omni(
        model=options.model,
        dtype=options.dtype,
        enforce_eager=True,
        max_num_seqs=REQUESTS,
        step_execution=server.step_execution,
        cache_backend=server.cache_backend,
        cache_config=server.cache_config and dict(server.cache_config),
    )
    try:
        generate(steps=2)  # a warm-up
        return generate(STEPS)
    finally:
        omni.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()

    # The servers take turns, so that a busy spell of the machine does not fall on one of them alone.
    rounds = [[seconds_for_all(server, options) for server in SERVERS] for _ in range(ROUNDS)]
    best = [Seconds(*map(min, zip(*times, strict=True))) for times in zip(*rounds, strict=True)]
    baseline = best[SERVERS.index(BASELINE)]
    table = [
        {
            "step execution": "yes" if server.step_execution else "no",
            "cache": server.cache,
            "throughput by the wall-clock": f"{baseline.wall_clock / seconds.wall_clock:.2f}x",
            "by processor time": f"{baseline.processor / seconds.processor:.2f}x",
        }
        for server, seconds in zip(SERVERS, best, strict=True)
    ]
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{processor()}, one thread"
    is_busy = any(seconds.wall_clock > 1.1 * seconds.processor for seconds in best) and not torch.cuda.is_available()
    caveat = " The machine was busy with other work, so the wall-clock is unreliable." if is_busy else ""
    text = f"{hardware}, torch {torch.__version__}.{caveat}\n\n{markdown(table)}"
    print(f"seconds in each round: {rounds}\n\n{text}")
    rewrite(DOCS / "vllm-omni.md", {"step-execution": text})
    if baseline.wall_clock / best[SERVERS.index(OURS)].wall_clock < TARGET:
        raise SystemExit(f"speedup=3 must give at least {TARGET} times the throughput of uncached step execution")


if __name__ == "__main__":
    main()
