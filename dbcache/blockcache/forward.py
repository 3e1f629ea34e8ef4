"""One pass through a stack of blocks under the threshold rule: probe, decide, then skip or run and store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dbcache.adapters.distributed import SyncGroup, local
from dbcache.adapters.experts import Stack
from dbcache.adapters.models import parameters_of
from dbcache.adapters.offload import OffloadGroups
from dbcache.adapters.tensors import fill, map_tensors, named_arguments, template_of
from dbcache.blockcache.handed_on import with_names, with_objects
from dbcache.blockcache.policy import decide_by_probe
from dbcache.blockcache.residuals import History
from dbcache.blockcache.spans import InPlaceWatch, Span, Wiring
from dbcache.config import DBCacheConfig
from dbcache.hooks import Args, Kwargs, Method
from dbcache.kernels import probe
from dbcache.stats import Reason, Verdict


@dataclass
class Stored:
    """The residuals of one span of the middle blocks, one for each output."""

    wiring: Wiring
    residuals: list[History]


@dataclass
class Branch:
    """What one guidance branch keeps from its last computed pass."""

    signature: object
    skipped: int = 0
    in_a_row: int = 0
    reference: History = field(default_factory=lambda: History(1))  # the residual of the first `fn` blocks
    probe_wiring: Wiring | None = None
    spans: dict[int, Stored] = field(default_factory=dict)  # by the span's first block
    templates: dict[int, Any] = field(default_factory=dict)  # of each middle block's output
    watch: InPlaceWatch = field(default_factory=InPlaceWatch)

    @property
    def nbytes(self) -> int:
        return self.reference.nbytes + sum(each.nbytes for span in self.spans.values() for each in span.residuals)


class Forecast(NamedTuple):
    """The output of a span that is being skipped."""

    last_block: int  # which will return it
    tensors: list[Tensor]


@dataclass
class CachedForward:
    stack: Stack
    config: DBCacheConfig
    branch: Branch
    step: int  # counted from the expert's first
    verdict: Verdict | None  # None until the probe has decided
    keeps_reference: bool  # a static mask never looks at it
    ranks: SyncGroup
    valid_tokens: Callable[[], int] | None
    offload: OffloadGroups
    blocks_run: int = 0
    blocks_called: int = 0
    _position: int = -1  # of the latest block
    _probe: Span | None = None
    _middle: Span | None = None
    _middle_start: int = 0
    _forecast: Forecast | None = None

    def on_block(self, method: Method, block: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        position = self.stack.positions[id(block)]
        if position <= self._position:
            raise RuntimeError(
                f"{self.stack.name} called block {position} after block {self._position}, but the threshold "
                "rule needs each block once a call, in order. Give blocks= in the order in which they run, or "
                "use DBCacheConfig(speedup=...)"
            )
        self._position = position
        self.blocks_called += 1
        arguments = named_arguments(parameters_of(block), args, kwargs)
        inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}

        def run() -> Any:
            self.offload.run(block)
            self.blocks_run += 1
            return with_names(method(*args, **kwargs), arguments)

        return with_objects(self._run_or_skip(block, run, inputs), arguments)

    def _run_or_skip(self, block: nn.Module, run: Method, inputs: dict[str, Tensor]) -> Any:
        if self._position < self.config.fn:
            return self._run_probe_block(run, inputs)
        if self._position >= self.stack.size - self.config.bn:
            self.finish()
            return run()
        if self._decide().skip:
            self.offload.skip(block)
            return self._skip_middle_block(inputs)
        return self._run_middle_block(run, inputs)

    def finish(self) -> Verdict:
        """Close what is still open, since a model need not call every block."""
        verdict = self._decide()
        self._store_middle()
        if self.within_a_skip:
            raise self._other_blocks()
        return verdict

    @property
    def within_a_skip(self) -> bool:
        """Between a skipped span's first block and its last, nothing that the model computes is used."""
        return self._forecast is not None

    def _run_probe_block(self, run: Method, inputs: dict[str, Tensor]) -> Any:
        if (self.verdict and self.verdict.skip) or not self.keeps_reference:
            return run()
        if self._probe is None or not self._probe.flows_into(inputs):  # a residual cannot span a change of streams
            self._probe = Span(inputs, self.branch.probe_wiring, self.branch.watch)
        output = self._probe.run_block(self._position, run, inputs)
        if self._position == self.config.fn - 1:
            self._decide()  # now, before the model adds anything to the output
        return output

    def _decide(self) -> Verdict:
        """The first call closes the probe, and stores its residual unless it skips. Later ones repeat the verdict."""
        span = self._probe
        self._probe = None
        if span is None:
            self.verdict = self.verdict or Verdict(False, Reason.NEW_INPUT)
            return self.verdict
        before, after = self._close_probe(span)
        self.verdict = self.verdict or self._measure(after, before)
        if not self.verdict.skip:
            self.branch.reference.record(self.step, after, less=before)
        return self.verdict

    def _close_probe(self, span: Span) -> tuple[Tensor, Tensor]:
        """This rank's real tokens of the main stream, before the probe's blocks and after them."""
        wiring = span.close(self.ranks.localize, self.stack.main_stream)
        self.branch.probe_wiring = wiring
        if self.stack.main_stream in wiring.streams:
            index = wiring.streams.index(self.stack.main_stream)
        else:
            index = max(range(len(span.outputs)), key=lambda i: span.outputs[i].numel())
        after = span.outputs[index]
        before = self._source(span.first_inputs, wiring.sources[index], after)
        before = after.new_zeros(()).expand_as(after) if before is None else before.to(after.device)
        before = local(before, like=after)
        after = local(after)
        if self.valid_tokens is None:
            return before, after
        valid = self.valid_tokens()
        return before[..., :valid, :], after[..., :valid, :]

    def _measure(self, after: Tensor, before: Tensor) -> Verdict:
        """A rank with nothing to compare still joins the `all_reduce`, with a third value that makes all compute."""
        stored = self.branch.reference.values
        if stored and stored[0].shape == after.shape and self.branch.spans:
            sums = probe(after, before, stored[0])
            if self.ranks.groups:
                sums = torch.nn.functional.pad(sums, (0, 1))
        else:
            sums = torch.arange(3, device=after.device).eq(2).float()  # [0, 0, 1], with no copy from the host
        change, previous, *must_compute = self.ranks.all_reduce(sums).tolist()  # the call's one wait for the device
        if any(must_compute):
            return Verdict(False, Reason.NEW_INPUT)
        return decide_by_probe(self.config.threshold, change, previous)

    def _run_middle_block(self, run: Method, inputs: dict[str, Tensor]) -> Any:
        position = self._position
        if self._middle is not None and not self._middle.flows_into(inputs):
            self._store_middle()
        if self._middle is None:
            stored = self.branch.spans.get(position)
            self._middle = Span(inputs, stored.wiring if stored else None, self.branch.watch)
            self._middle_start = position
        span = self._middle
        output = span.run_block(position, run, inputs)
        if position not in self.branch.templates:
            self.branch.templates[position] = template_of(output)
        if position == (span.wiring.last_block if span.wiring else self.stack.size - self.config.bn - 1):
            self._store_middle()
        return output

    def _store_middle(self) -> None:
        span = self._middle
        self._middle = None
        if span is None:
            return
        if not span.outputs:
            raise self._other_blocks()
        wiring = span.close(self.ranks.localize, self.stack.main_stream)
        stored = self.branch.spans.get(self._middle_start)
        if stored is None or stored.wiring is not wiring:
            depth = self.config.taylor_order + 1 if self.config.forecast == "taylor" else 1
            stored = Stored(wiring, [History(depth) for _ in span.outputs])
            self.branch.spans[self._middle_start] = stored
        for residual, output, source in zip(stored.residuals, span.outputs, wiring.sources, strict=True):
            residual.record(self.step, output, less=self._source(span.first_inputs, source, output))

    def _skip_middle_block(self, inputs: dict[str, Tensor]) -> Any:
        """Form input + residual at a span's first block, and return it from its last. The others return placeholders.

        What the model adds in between, such as a ControlNet's signal, is in the residual already, and is dropped.
        """
        if self._forecast is None and (stored := self.branch.spans.get(self._position)):
            self._forecast = Forecast(stored.wiring.last_block, self._apply(stored, inputs))
        if self._forecast is None or self._position not in self.branch.templates:
            raise self._other_blocks()
        last_block, tensors = self._forecast
        template = self.branch.templates[self._position]
        if self._position == last_block:
            self._forecast = None
            return fill(template, tensors)
        by_shape = {tensor.shape: tensor for tensor in reversed(inputs.values())}

        def placeholder(like: Tensor) -> Tensor:
            found = by_shape.get(like.shape)
            return torch.zeros_like(like, device=tensors[0].device) if found is None else found

        return map_tensors(template, placeholder)

    def _apply(self, stored: Stored, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            residual.forecast(self.step, plus=self._source(inputs, source, residual.values[0]))
            for residual, source in zip(stored.residuals, stored.wiring.sources, strict=True)
        ]

    def _source(self, inputs: Mapping[str, Tensor], name: str | None, output: Tensor) -> Tensor | None:
        """The input that an output adds to. An output with none is stored whole."""
        if name is None:
            return None
        if name not in inputs or (part := self.ranks.localize(inputs[name], output)) is None:
            raise self._other_blocks()
        return part

    def _other_blocks(self) -> RuntimeError:
        return RuntimeError(
            f"{self.stack.name} called its blocks in another way than in the last computed step, on input of the "
            "same shapes. The threshold rule cannot follow that: use DBCacheConfig(speedup=...) for this model"
        )
