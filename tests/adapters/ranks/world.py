"""Run a function on real processes that talk over gloo on loopback."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# The imports take seconds, so one server makes them, and each rank is forked from it.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.adapters.ranks.runs", "tests.adapters.ranks.own_model"])


def on_ranks(size, function, *args, timeout=180, backend="cpu:gloo"):
    """What `function(*args)` returns on each rank of a new world. A rank that raises or hangs fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(size)]
        work = pickle.dumps((function, args))
        ranks = [_processes.Process(target=_main, args=(r, size, files[r], work, backend)) for r in range(size)]
        try:
            for rank in ranks:
                rank.start()
            _wait_for(ranks, files, time.monotonic() + timeout)
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
                    rank.join()
        return [pickle.loads(file.read_bytes()) for file in files]


def _wait_for(ranks, files, deadline):
    while True:
        codes = [rank.exitcode for rank in ranks]
        failures = [
            f"rank {rank} ended with {code}:\n{file.read_text(errors='replace') if file.exists() else ''}"
            for rank, (code, file) in enumerate(zip(codes, files, strict=True))
            if code
        ]
        assert not failures, "\n".join(failures)
        if not (running := [rank for rank, code in enumerate(codes) if code is None]):
            return
        ended = wait([ranks[rank].sentinel for rank in running], max(deadline - time.monotonic(), 0))
        assert ended, f"ranks {running} hang"


def _main(rank, size, file, work, backend):
    gc.freeze()  # a collection would visit, and so copy, all that the server imported
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        if "nccl" not in backend:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(1)
        if sys.platform == "linux":  # gloo spins on a lock whose holder it has just preempted
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        function, args = pickle.loads(work)
        store = dist.FileStore(str(file.with_name("store")), size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        file.write_bytes(pickle.dumps(function(*args)))
        # Wait outside gloo: a rank that left would turn another's hang into an error, and a barrier might pair up.
        store.set(f"done {rank}", "")
        store.wait([f"done {other}" for other in range(size)], timedelta(hours=1))
    except BaseException:
        file.write_text(traceback.format_exc())
        sys.exit(1)
