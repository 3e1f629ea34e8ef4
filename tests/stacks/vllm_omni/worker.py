"""The stack's diffusion engine with one worker in this process, for tests that choose when each batch runs."""

import itertools
import os
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL.Image import Image
from torch.utils._pytree import tree_leaves

OFF = {"enabled": False}


class Run(NamedTuple):
    outputs: list[torch.Tensor]
    blocks: int  # that ran

    def equals(self, other):
        return all(torch.equal(own, theirs) for own, theirs in zip(self.outputs, other.outputs, strict=True))

    def errors(self, other):
        return [relative_error(own, theirs) for own, theirs in zip(self.outputs, other.outputs, strict=True)]


def relative_error(tensor, reference):
    return float((tensor.float() - reference.float()).norm() / reference.float().norm())


def tensors_in(output):
    leaves = tree_leaves(output.output if output.media is None else output.media.video.tensor)
    leaves = [torch.tensor(np.array(leaf)) if isinstance(leaf, Image | np.ndarray) else leaf for leaf in leaves]
    return [leaf.clone() for leaf in leaves if torch.is_tensor(leaf)]


class Worker:
    def __init__(self, engine, blocks):
        """`blocks` is the path of a list of blocks in the pipeline. Hooks of torch's own count them as they run."""
        self.engine = engine
        self.runner = engine.executor.driver_worker.worker.model_runner
        self.pipeline = self.runner.pipeline
        self.blocks_run = 0
        self.batches = []  # under step execution, the requests in each
        self.finished = {}  # each request's output, by its name
        self._names = map(str, itertools.count())
        for block in attrgetter(blocks)(self.pipeline):
            block.register_forward_hook(self._count_block)

    def _count_block(self, *_):
        self.blocks_run += 1

    def add(self, prompt, settings=None, *, extra_args=None, **params):
        """Queue a request, and return its name."""
        from vllm_omni.diffusion.request import OmniDiffusionRequest
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        extra_args = dict(extra_args or {}) | ({} if settings is None else {"dbcache": settings})
        params = OmniDiffusionSamplingParams(**{"seed": 0, "output_type": "latent"} | params, extra_args=extra_args)
        request = OmniDiffusionRequest(dict(prompt), params, next(self._names))
        return self.engine.scheduler.add_request(self.engine._prepare_request_for_admission(request))

    def run_batch(self):
        """One turn of the engine's own loop."""
        engine = self.engine
        engine._process_aborts_queue()
        scheduled = engine.scheduler.schedule()
        if scheduled.is_empty:
            return
        self.batches.append(list(scheduled.scheduled_request_ids))
        outputs = engine.execute_fn(scheduled)
        for name in engine.scheduler.update_from_output(scheduled, outputs):
            self.finished[name] = engine._finalize_finished_request(name, outputs.get_request_output(name))

    def run_all(self):
        while self.engine.scheduler.has_requests():
            self.run_batch()

    def outputs_of(self, name):
        output = self.finished.pop(name)
        if output.error:
            raise RuntimeError(output.error)
        return tensors_in(output)

    def generate(self, prompt, settings=None, **params):
        before = self.blocks_run
        name = self.add(prompt, settings, **params)
        self.run_all()
        return Run(self.outputs_of(name), self.blocks_run - before)


@contextmanager
def start_worker(model, blocks, variables=None, *, warm_up=False, **arguments):
    from vllm_omni.diffusion.data import OmniDiffusionConfig
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine
    from vllm_omni.plugins import load_omni_general_plugins

    load_omni_general_plugins()
    defaults = {"dtype": torch.float32, "enforce_eager": True, "cache_backend": "dbcache", "extras": {}}
    with mock.patch.dict(os.environ, variables or {}):
        config = OmniDiffusionConfig.from_kwargs(model=str(model), **defaults | arguments)
        config.enrich_config()
        engine = DiffusionEngine.resolve_engine_class(config)(config)
        try:
            if warm_up:
                engine.run_startup_warmup()
            yield Worker(engine, blocks)
        finally:
            engine.close()
