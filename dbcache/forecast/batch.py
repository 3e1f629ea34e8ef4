"""How a batch holds its samples. With guidance in one batch, it holds each of them once for each branch."""

from typing import NamedTuple

import torch
from torch import Tensor

from dbcache.forecast.path import Array


class Batch(NamedTuple):
    samples: int = 1
    neighbours: int = 1  # a sample's rows that lie side by side. Most loops join whole batches, and then it is 1

    def by_branch(self, rows: Tensor) -> Tensor:
        """With the second last axis split in two: the branches, and the samples."""
        neighbours = 1 if rows.shape[-2] % (self.samples * self.neighbours) else self.neighbours
        split = rows.reshape(*rows.shape[:-2], -1, self.samples, neighbours, rows.shape[-1])
        return split.transpose(-2, -3).flatten(-4, -3)

    def for_rows(self, of_samples: Tensor, rows: Tensor) -> Tensor:
        """A column with a number for each sample, as one with a number for each of these rows."""
        of_samples = of_samples.to(rows.device)
        repeats, left = divmod(len(rows), len(of_samples))
        if len(of_samples) in (1, len(rows)):
            return of_samples
        if left:
            return of_samples.mean(0, keepdim=True)
        return of_samples.repeat_interleave(repeats, 0) if self.neighbours > 1 else torch.cat([of_samples] * repeats)


def find_batch(latents: Array, output_rows: int) -> Batch:
    """The branches of a sample are given the same latent."""
    rows, width = latents.shape
    for samples in (count for count in range(1, rows + 1) if rows % count == 0 and output_rows % count == 0):
        if (latents.reshape(-1, samples, width) == latents[:samples]).all():
            return Batch(samples)
        side_by_side = latents.reshape(samples, -1, width)
        if (side_by_side == side_by_side[:, :1]).all():
            return Batch(samples, rows // samples)
    return Batch()
