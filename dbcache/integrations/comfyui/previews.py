"""Taking the payback out of the x0 that a sampler reports, which becomes its preview and its denoised output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dbcache.forecast.sketch import Sketcher, dot
from dbcache.integrations.comfyui.job import Job
from dbcache.integrations.comfyui.streams import split

_RIDGE = 1e-5


class Previews:
    """The reported x0 is guided, so each branch's payback is weighted as a fit finds its output to be."""

    def __init__(self, job: Job, sizes: Sequence[int]) -> None:
        self._job = job
        self._sizes = sizes
        self._sketchers = [Sketcher(size, job.noise.device) for size in sizes]
        self._outputs: list[list[Tensor]] = []  # sketches of each stream, for each branch of the latest step

    def open_step(self) -> None:
        self._outputs = []

    def add(self, streams: Sequence[Tensor]) -> None:
        """A model call's outputs, as guidance gets them."""
        self._outputs.append([sketch(each[:, 0]) for sketch, each in zip(self._sketchers, streams, strict=True)])

    def without_payback(self, x0: Tensor, paybacks: Sequence[Tensor | None]) -> Tensor:
        job = self._job
        is_latent = isinstance(x0, Tensor) and x0.shape == job.noise.shape
        if not is_latent or all(each is None for each in paybacks):
            return x0
        clean = x0.clone(memory_format=torch.contiguous_format)
        denoised = x0  # the part that comes from the model
        masks: Sequence[Tensor | None] = [None] * len(self._sizes)
        if job.mask is not None and job.latent is not None:
            latent = job.latent.to(x0)
            # A mask that changes with the step shows only in the values that it has kept.
            mask = (x0 != latent if "denoise_mask_function" in job.options else job.mask).to(x0).expand_as(x0)
            denoised = x0 - (1 - mask) * latent
            masks = split(mask, self._sizes)
        streams = zip(split(clean, self._sizes), split(denoised, self._sizes), masks, paybacks, strict=True)
        for index, (stream, guided, own_mask, payback) in enumerate(streams):
            if payback is not None:
                weights = self._guidance(index, guided, own_mask)
                branches = payback.reshape(-1, len(x0), payback.shape[1])[: len(weights)]
                total = (weights * branches).sum(0)[:, None].to(stream)
                stream.sub_(total if own_mask is None else total * own_mask)
        return clean

    def _guidance(self, stream: int, guided: Tensor, mask: Tensor | None) -> Tensor:
        """The weight of each branch in each sample. They add up to 1."""
        sketch = self._sketchers[stream]
        rows = torch.cat([each[stream] for each in self._outputs])
        branches = rows.reshape(-1, len(guided), rows.shape[1])
        if len(branches) == 1:
            return branches.new_ones(1, 1, 1)
        if mask is not None:
            branches = branches * sketch(mask[:, 0])
        basis = branches[1:] - branches[0]
        gram = dot(basis[:, None], basis)[..., 0].permute(2, 0, 1)
        gram.diagonal(dim1=1, dim2=2).mul_(1 + _RIDGE).add_(1e-20)
        target = dot(basis, sketch(guided[:, 0]) - branches[0]).transpose(0, 1)
        others: Tensor = torch.linalg.solve_ex(gram, target).result.transpose(0, 1).nan_to_num(0, 0, 0)
        return torch.cat([1 - others.sum(0, keepdim=True), others])
