"""Spans: runs of blocks with the same streams, the tensors that flow from block to block.

A span's residual is its last output less its first input.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dbcache.adapters.distributed import local
from dbcache.adapters.tensors import tensors_of
from dbcache.hooks import Method
from dbcache.kernels import combine

Localize = Callable[[Tensor, Tensor], Tensor | None]
"""Gives the part of an input that has an output's shape (all of it, or this rank's shard), or None."""


class InPlaceWatch:
    """Keeps a block's inputs safe from the block, and stops copying them once it is seen to leave them alone.

    Values are compared, since inference tensors have no version counter. Nothing waits for a GPU's answer: the
    copying goes on until it has arrived.
    """

    def __init__(self) -> None:
        self._findings: list[Tensor] = []
        self._overwritten: Tensor | None = None
        self._safe: bool | None = None
        self._arrival: torch.cuda.Event | None = None

    def keep(self, tensor: Tensor) -> Tensor:
        if self._safe is None and self._overwritten is not None and self._has_arrived():
            self._safe = not self._overwritten.numpy()
        if self._safe:
            return tensor
        return combine([tensor], [1.0]) if tensor.is_floating_point() else tensor.clone()

    def inspect(self, given: Tensor, kept: Tensor, outputs: Sequence[Tensor]) -> None:
        if self._overwritten is None and not given.is_meta:
            given = local(given)
            # An input that is handed on could be overwritten by a later block, or by the loop.
            handed_on = any(torch._C._is_alias_of(given, local(output)) for output in outputs)  # type: ignore[attr-defined]
            self._findings.append((given != local(kept)).any() | handed_on)

    def conclude(self) -> None:
        """Call after each whole pass. The first one's findings decide."""
        if self._findings:
            found = torch.stack([finding.to(self._findings[0].device) for finding in self._findings]).any()
            self._overwritten = found.to("cpu", non_blocking=found.is_cuda)
            self._findings = []
            if found.is_cuda:
                self._arrival = torch.cuda.current_stream(found.device).record_event()

    def _has_arrived(self) -> bool:
        """Whether the device has copied its answer to the host."""
        return self._arrival is None or bool(self._arrival.query())  # type: ignore[no-untyped-call]


@dataclass
class Wiring:
    """What a branch has learned about one span, so that later calls need not work it out."""

    last_block: int
    streams: list[str | None] = field(default_factory=list)  # the last block's input behind each output
    sources: list[str | None] = field(default_factory=list)  # the first block's input behind each output


class Span:
    """A span while its blocks run."""

    def __init__(self, inputs: Mapping[str, Tensor], wiring: Wiring | None, watch: InPlaceWatch) -> None:
        self.wiring = wiring
        self.outputs: list[Tensor] = []
        self._watch = watch
        self._block: int | None = None  # the position of the latest one that ran
        self._last_inputs: Mapping[str, Tensor] = {}
        if wiring:
            inputs = {name: tensor for name, tensor in inputs.items() if name in wiring.sources}
        # Until the streams are known, copy no input of a higher rank: a per-token modulation is six hidden tensors.
        rank = next((tensor.ndim for tensor in inputs.values()), 0)
        self._copied = [name for name, tensor in inputs.items() if wiring or tensor.ndim <= rank]
        self.first_inputs = {**inputs, **{name: watch.keep(inputs[name]) for name in self._copied}}

    def flows_into(self, inputs: Mapping[str, Tensor]) -> bool:
        """Whether the next block takes what the last one gave."""
        shapes = [tensor.shape for tensor in inputs.values()]
        return all(output.shape in shapes for output in self.outputs if output.is_floating_point())

    def run_block(self, position: int, run: Method, inputs: Mapping[str, Tensor]) -> Any:
        # What the block before took and gave is freed before this one allocates.
        self.outputs = []
        self._last_inputs = {}
        output = run()
        self.outputs = tensors_of(output)
        self._last_inputs = inputs
        if self._block is None:
            for name in self._copied:
                self._watch.inspect(inputs[name], self.first_inputs[name], self.outputs)
        self._block = position
        return output

    def close(self, localize: Localize, main: str) -> Wiring:
        assert self._block is not None
        if self.wiring is None or self.wiring.last_block != self._block:
            streams = pair(self.outputs, self._last_inputs, localize, main)
            sources = [self._source(*link, localize) for link in zip(self.outputs, streams, strict=True)]
            self.wiring = Wiring(self._block, streams, sources)
        return self.wiring

    def _source(self, output: Tensor, stream: str | None, localize: Localize) -> str | None:
        """The first block's input of the stream's name, or else any of its shape."""
        if stream in self.first_inputs and localize(self.first_inputs[stream], output) is not None:
            return stream
        return pair([output], self.first_inputs, localize)[0]


def pair(
    outputs: Sequence[Tensor], inputs: Mapping[str, Tensor], localize: Localize, main: str = ""
) -> list[str | None]:
    """For each output, the name of the input of its shape; on a tie, of the nearest in value.

    `main` is known to be a stream, so it pairs with the last output of its shape.
    """
    free = {name: tensor for name, tensor in inputs.items() if tensor.is_floating_point()}
    shapes = [output.shape for output in outputs]
    partners: list[str | None] = []
    for index, output in enumerate(outputs):
        parts = {name: part for name, tensor in free.items() if (part := localize(tensor, output)) is not None}
        names = list(parts) if output.is_floating_point() else []
        if main in names and output.shape != free[main].shape and free[main].shape in shapes:
            names.remove(main)  # it comes out whole, so a shorter stream is no shard of it
        if main in names and all(later.shape != output.shape for later in outputs[index + 1 :]):
            names = [main]
        if len(names) > 1 and not output.is_meta:
            distances = torch.stack([_distance(output, parts[name]) for name in names])
            names = [names[int(distances.argmin())]]
        partner = names[0] if names else None
        partners.append(partner)
        if partner is not None:
            del free[partner]
    return partners


def _distance(output: Tensor, part: Tensor) -> Tensor:
    stride = max(output.shape[-1] // 64, 1) if output.ndim else 0
    sample = (..., slice(None, None, stride)) if stride else ()
    return (output[sample].float() - part[sample].to(output.device)).abs().nanmean()
