"""The real engine, and requests to it whose blocks are counted apart from dbcache."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from dbcache import demo

BLOCKS = 12  # in each of the small models
WAN_CALLS = 80  # 40 steps, with guidance


@dataclass
class Result:
    latents: torch.Tensor
    blocks: list[int]  # that ran on each rank

    def error(self, reference):
        """Relative to another result's latents, or to a tensor."""
        reference = getattr(reference, "latents", reference)
        return float((self.latents - reference).norm() / reference.norm())


def attention_calls(ranks):
    files = [Path(os.environ["OMNI_CPU_FOLDER"], f"attention-{rank}") for rank in range(ranks)]
    return [file.stat().st_size if file.exists() else 0 for file in files]


def noise(size=(32, 32), seed=0):
    return torch.randn(1, 3, 3, *size, generator=torch.Generator().manual_seed(seed))


class Engine:
    def __init__(self, omni, ranks):
        self.omni = omni
        self.ranks = ranks

    def wan(self, settings=None, *, size=(32, 32), image=None, solver="unipc", prompt=demo.PROMPTS[0], **params):
        """`settings` are the request's own for dbcache, and `size` is that of the latents."""
        extra = {"sample_solver": solver} | ({"dbcache": settings} if settings else {})
        request = {"prompt": prompt} | ({"multi_modal_data": {"image": image}} if image else {})
        shape = {"height": 8 * size[0], "width": 8 * size[1], "num_frames": 9, "max_sequence_length": 8}
        return self.generate(request, 2, **shape | {"num_inference_steps": 40, "extra_args": extra} | params)

    def flux(self, embeddings, settings=None, **params):
        extra = {"dbcache": settings} if settings else {}
        shape = {"height": 128, "width": 128, "num_inference_steps": 28}
        return self.generate({"prompt": ""} | embeddings, 1, **shape | {"extra_args": extra} | params)

    def generate(self, request, attentions_per_block, **params):
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        before = attention_calls(self.ranks)
        params = OmniDiffusionSamplingParams(**{"seed": 0, "output_type": "latent"} | params)
        (output,) = self.omni.generate(request, params, use_tqdm=False)
        if not output.images:
            raise RuntimeError(output.error)
        calls = [after - earlier for after, earlier in zip(attention_calls(self.ranks), before, strict=True)]
        return Result(torch.as_tensor(np.array(output.images[0])).float(), [n // attentions_per_block for n in calls])


@contextmanager
def start(model, variables=None, *, ranks=1, **arguments):
    """With one rank the worker runs in this process. More are processes that the engine starts."""
    from vllm_omni import Omni

    defaults = {"dtype": "float32", "enforce_eager": True, "boundary_ratio": 0.875, "output_type": "latent"}
    with mock.patch.dict(os.environ, variables or {}):
        omni = Omni(model=str(model), **defaults | arguments)
        try:
            yield Engine(omni, ranks)
        finally:
            omni.close()
