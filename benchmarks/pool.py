"""Run the benchmarks' jobs, each in a fresh process: peers patch classes, and some jobs fork."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed

import torch

from benchmarks.pages import publish


def run(jobs, workers, threads=1):
    """Run each (module, function, arguments...), and publish the sections that it returns."""
    with ThreadPoolExecutor(workers) as pool:
        for done in as_completed([pool.submit(call_in_new_process, threads, *job) for job in jobs]):
            publish(done.result() or {})


def call_in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call, *arguments).result()


def call(threads, module, function, *arguments):
    torch.set_num_threads(threads)
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)
