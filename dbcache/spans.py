"""Spans: runs of blocks with the same streams. A span's residual is its last output less its first input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dbcache.distributed import local
from dbcache.kernels import combine
from dbcache.streams import Localize, pair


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
        if self._safe is None and self._overwritten is not None and (self._arrival is None or self._arrival.query()):  # type: ignore[no-untyped-call]
            self._safe = not self._overwritten.numpy()
        if self._safe:
            return tensor
        return combine([tensor], [1.0]) if tensor.is_floating_point() else tensor.clone()

    def inspect(self, given: Tensor, kept: Tensor, outputs: Sequence[Tensor]) -> None:
        if self._overwritten is None and not given.is_meta:
            given, kept, outputs = local(given), local(kept), [local(output) for output in outputs]
            # An input that is handed on could be overwritten by a later block, or by the loop.
            handed_on = any(torch._C._is_alias_of(given, output) for output in outputs)  # type: ignore[attr-defined]
            self._findings.append((given != kept).any() | handed_on)

    def conclude(self) -> None:
        """Call after each whole pass. The first one's findings decide."""
        if self._findings:
            found = torch.stack([finding.to(self._findings[0].device) for finding in self._findings]).any()
            self._overwritten, self._findings = found.to("cpu", non_blocking=found.is_cuda), []
            if found.is_cuda:
                self._arrival = torch.cuda.current_stream(found.device).record_event()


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
        self._block = -1
        self._last_inputs: Mapping[str, Tensor] = {}
        if wiring:
            inputs = {name: tensor for name, tensor in inputs.items() if name in wiring.sources}
        # Until the streams are known, spare what can't be one: a per-token modulation is six hidden tensors.
        rank = next((tensor.ndim for tensor in inputs.values()), 0)
        self._copied = [name for name, tensor in inputs.items() if wiring or tensor.ndim <= rank]
        self.first_inputs = {**inputs, **{name: watch.keep(inputs[name]) for name in self._copied}}

    def flows_into(self, inputs: Mapping[str, Tensor]) -> bool:
        """Whether the next block takes what the last one gave."""
        shapes = [tensor.shape for tensor in inputs.values()]
        return all(output.shape in shapes for output in self.outputs if output.is_floating_point())

    def before_block(self) -> None:
        self.outputs, self._last_inputs = [], {}

    def after_block(self, block: int, inputs: Mapping[str, Tensor], outputs: list[Tensor]) -> None:
        if self._block < 0:
            for name in self._copied:
                self._watch.inspect(inputs[name], self.first_inputs[name], outputs)
        self._block, self.outputs, self._last_inputs = block, outputs, inputs

    def close(self, localize: Localize, main: str) -> Wiring:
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
