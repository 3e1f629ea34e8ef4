"""Finding the streams of a model's call: each output that the loop steps on, and the input that it is made for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.experts import Call
from dbcache.adapters.tensors import latent_name, leaves_of
from dbcache.forecast.first_step import moves_as_far
from dbcache.forecast.forecaster import ModelInput
from dbcache.forecast.path import Path
from dbcache.forecast.sketch import Sketcher

MOST_SAMPLES = 64  # a matrix with more rows holds the tokens of one sample, with no batch axis
BRANCH_COSINE = 0.9  # two guidance branches are more alike than this, but v and x0 are not


@dataclass(frozen=True)
class Layout:
    """Where one stream, such as the video or the audio, lies in a call."""

    outputs: tuple[int, ...]  # among the output's tensors. Several are samples, as in Wan's lists, or guidance branches
    shape: tuple[int, ...]  # of the part of each that is stepped on. A learned variance may follow it
    has_batch_axis: bool
    argument: str | None = None  # that holds the latent, if one was found
    paths: tuple[str, ...] = ()  # of the latent's tensors

    @property
    def size(self) -> int:
        """The values in one sample."""
        return math.prod(self.shape[self._first_axis :])

    @property
    def _first_axis(self) -> int:
        """Of one sample."""
        return 1 if self.has_batch_axis else 0

    def output(self, tensors: Sequence[Tensor]) -> Tensor:
        """With a row for each sample. It may be a view."""
        return self._rows([tensors[index] for index in self.outputs])

    def latent_tensors(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        if self.argument is None or self.argument not in arguments:
            return []
        leaves = dict(leaves_of(self.argument, arguments[self.argument]))
        return [value for value in map(leaves.get, self.paths) if isinstance(value, Tensor)]

    def latent(self, arguments: Mapping[str, Any]) -> Tensor | None:
        """As `output`. None if these arguments have no such latent."""
        tensors = self.latent_tensors(arguments)
        first = self._first_axis
        for tensor in tensors:
            if tensor.ndim != len(self.shape) or any(map(int.__lt__, tensor.shape[first:], self.shape[first:])):
                return None
        return self._rows(tensors) if tensors else None

    def input_of(self, call: Call) -> ModelInput:
        return ModelInput(call.key, call.step, call.stage, call.part, call.is_new, self.latent(call.arguments))

    def write(self, tensors: list[Tensor], rows: Tensor) -> None:
        """Put new tensors with these values in the stream's places. `rows` may become one of them."""
        parts = rows.chunk(len(self.outputs))
        for index, part in zip(self.outputs, parts, strict=True):
            like = tensors[index]
            if like.shape == self.shape:
                tensors[index] = part.reshape(self.shape).to(like.dtype)
            else:
                tensors[index] = like.clone()
                self._part(tensors[index]).copy_(part.reshape(self.shape))

    def _rows(self, tensors: Sequence[Tensor]) -> Tensor:
        rows = [self._part(tensor).reshape(-1, self.size) for tensor in tensors]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def _part(self, tensor: Tensor) -> Tensor:
        for axis in range(self._first_axis, tensor.ndim):
            if tensor.shape[axis] != self.shape[axis]:
                tensor = tensor.narrow(axis, 0, self.shape[axis])
        return tensor


class _Input(NamedTuple):
    argument: str
    path: str
    tensor: Tensor


def find_layouts(arguments: Mapping[str, Any], outputs: Sequence[Tensor], *, has_one_path: bool) -> list[Layout]:
    """The first output is always a stream. A later one is if an input has its shape, which a KV cache's has not.

    Outputs are joined into one stream only if the loop `has_one_path`. A host that gives more has told them apart.
    """
    inputs = [
        _Input(name, path, value)
        for name, argument in arguments.items()
        for path, value in leaves_of(name, argument)
        if isinstance(value, Tensor) and _can_be_stepped(value)
    ]
    main = latent_name(arguments)
    inputs.sort(key=lambda each: each.argument != main)
    layouts: list[Layout] = []
    for index, output in enumerate(outputs):
        if not _can_be_stepped(output):
            continue
        if has_one_path and layouts and _is_further_branch(output, layouts[-1], outputs):
            last = layouts.pop()
            layouts.append(replace(last, outputs=(*last.outputs, index), paths=last.paths + last.paths[:1]))
            continue
        matches = [each for each in inputs if _shared_shape(each.tensor, output)]
        if layouts:  # a prompt may come before the audio, and a model may give both v and x0 for one latent
            taken = {path for layout in layouts for path in layout.paths}
            matches = [each for each in matches if each.path not in taken or each.tensor.shape == output.shape]
            matches.sort(key=lambda each: (each.tensor.shape != output.shape, each.path in taken))
        if matches:
            name, path, latent = matches[0]
            shape = _shared_shape(latent, output)
            is_listed = isinstance(arguments[name], list)
            layouts.append(Layout((index,), shape, not is_listed and _has_batch_axis(shape), name, (path,)))
        elif not layouts:
            layouts.append(Layout((index,), tuple(output.shape), _has_batch_axis(output.shape)))
        if has_one_path and matches and len(layouts) > 1 and _are_one_batch(*layouts[-2:]):
            last = layouts.pop()
            first = layouts.pop()
            layouts.append(replace(first, outputs=first.outputs + last.outputs, paths=first.paths + last.paths))
    return layouts


class UnmatchedOutput:
    """An output that is packed otherwise than the model's input. Only its size can show that it is v."""

    def __init__(self, step: int, output: Tensor, latent: Tensor | None) -> None:
        self._step = step
        self._output = _flat_sketch(output)
        self._latents: list[Tensor] = []
        self._size = output.numel()
        self.add_latent(latent)

    def add_latent(self, latent: Tensor | None) -> None:
        if latent is not None and _can_be_stepped(latent) and latent.numel() == self._size and not latent.is_meta:
            self._latents.append(_flat_sketch(latent))

    def is_v(self, path: Path) -> bool:
        if len(self._latents) != 2:
            return True
        return moves_as_far(path, self._step, *(each.cpu().numpy() for each in (*self._latents, self._output)))


def _flat_sketch(tensor: Tensor) -> Tensor:
    return Sketcher(tensor.numel(), tensor.device)(tensor.reshape(1, -1))


def _can_be_stepped(value: Any) -> bool:
    is_local = isinstance(value, Tensor) and not hasattr(value, "placements")
    return is_local and value.is_floating_point() and value.ndim > 0 and value.numel() > 0


def _shared_shape(latent: Any, output: Tensor) -> tuple[int, ...]:
    """Empty unless they differ along one axis at the most, where channels or tokens were joined on."""
    if latent.ndim != output.ndim:
        return ()
    axes = [axis for axis in range(output.ndim) if latent.shape[axis] != output.shape[axis]]
    if len(axes) > 1 or (axes == [0] and (output.ndim == 1 or _has_batch_axis(output.shape))):
        return ()
    return tuple(map(min, latent.shape, output.shape))


def _has_batch_axis(shape: Sequence[int]) -> bool:
    return len(shape) > 2 or (len(shape) == 2 and shape[0] <= MOST_SAMPLES)


def _are_one_batch(one: Layout, other: Layout) -> bool:
    are_alike = (one.argument, one.shape) == (other.argument, other.shape)
    return are_alike and not one.has_batch_axis and other.paths[0] not in one.paths


def _is_further_branch(output: Tensor, layout: Layout, outputs: Sequence[Tensor]) -> bool:
    """Whether one call gives several guidance branches side by side. For outputs of one shape, this waits."""
    first = outputs[layout.outputs[0]]
    if output.shape != first.shape or not layout.has_batch_axis or output.is_meta:
        return False
    return bool(torch.cosine_similarity(first.flatten().float(), output.flatten().float(), 0) > BRANCH_COSINE)
