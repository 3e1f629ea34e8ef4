"""One pass through a model's blocks under the threshold rule: probe, decide, skip or run, store."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dbcache.adapters.models import Expert, parameters_of
from dbcache.adapters.offload import OffloadGroups
from dbcache.config import DBCacheConfig
from dbcache.distributed import Ranks, local
from dbcache.forecast.history import History
from dbcache.forecast.taylor import taylor_weights
from dbcache.hooks import RUN, Handling
from dbcache.kernels import probe
from dbcache.policy import Reason, Verdict, decide_by_probe
from dbcache.spans import InPlaceWatch, Span, Wiring
from dbcache.streams import fill, form_of, map_tensors, named_tensors, template_of, tensors_of

current_pass: ContextVar["Pass | None"] = ContextVar("dbcache_pass", default=None)


def call_block(block: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Handling:
    """The hook on every block."""
    current = current_pass.get()
    if current is not None and id(block) in current.expert.positions:
        return (yield from current.call(block, args, kwargs))
    if current is not None and id(block) in current.expert.between:
        if current.drops_work:
            current.offload.skip(block)
            return args[0]
        current.offload.run(block)
    return (yield)


@dataclass
class Stored:
    """The residuals of one span of the middle blocks, one for each output."""

    wiring: Wiring
    residuals: list[History]


@dataclass
class Memory:
    """What one branch keeps from its last computed pass."""

    reference: History = field(default_factory=lambda: History(1))  # the residual of the first `fn` blocks
    probe_wiring: Wiring | None = None
    spans: dict[int, Stored] = field(default_factory=dict)  # by the span's first block
    templates: dict[int, Any] = field(default_factory=dict)  # of each middle block's output
    watch: InPlaceWatch = field(default_factory=InPlaceWatch)

    @property
    def nbytes(self) -> int:
        residuals = (residual for span in self.spans.values() for residual in span.residuals)
        return self.reference.nbytes + sum(local(value).nbytes for r in residuals for value in r.values)


@dataclass
class Pass:
    expert: Expert
    config: DBCacheConfig
    memory: Memory
    ranks: Ranks
    step: int  # counted from the expert's first
    verdict: Verdict | None  # None until the probe has decided
    keeps_reference: bool  # a static mask never looks at it
    valid_tokens: Callable[[], int] | None
    offload: OffloadGroups
    blocks_run: int = 0
    blocks_called: int = 0
    _position: int = -1  # of the latest block
    _probe: Span | None = None
    _middle: Span | None = None
    _middle_start: int = 0
    _forecast: tuple[int, list[Tensor]] | None = None  # the block that will hand it out, and the tensors
    prepared: dict[int, Any] = field(default_factory=dict)  # for the hooks: most blocks of a known span need no look
    _offered: range = range(0)  # the blocks that `prepared` was filled for

    def call(self, block: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Handling:
        self._count_prepared()
        position = self.expert.positions[id(block)]
        if position <= self._position:
            raise RuntimeError(
                f"{self.expert.name} called block {position} after block {self._position}, but the threshold "
                "rule needs each block once a call, in order. Give blocks= in the order in which they run, or "
                "use DBCacheConfig(speedup=...)"
            )
        self._position = position
        self.blocks_called += 1
        if self._forecast is not None and position == self._forecast[0]:
            return self._hand_out(position, block)
        inputs = named_tensors(parameters_of(block), args, kwargs)
        if position < self.config.fn:
            return (yield from self._run_probe_block(position, inputs))
        if position >= self.expert.size - self.config.bn:
            self.finish()
            self.offload.run(block)
            self.blocks_run += 1
            return (yield)
        self._decide()
        if self._skipping:
            return self._skip_middle_block(position, block, inputs)
        return (yield from self._run_middle_block(position, inputs))

    def finish(self) -> None:
        """Close what is still open, since a model need not call every block."""
        self._count_prepared()
        self._decide()
        self._store_middle()
        if self._forecast is not None:
            raise self._other_blocks()

    @property
    def drops_work(self) -> bool:
        """Within a skipped span, nothing that the loop computes is used."""
        return self._forecast is not None

    @property
    def _skipping(self) -> bool:
        return self.verdict is not None and self.verdict.skip

    def _prepare(self, positions: range, answer: Any) -> None:
        self._offered = positions
        self.prepared.update(dict.fromkeys(self.expert.ids[positions.start : positions.stop], answer))

    def _count_prepared(self) -> None:
        taken: Sequence[int] = self._offered
        if not taken:
            return
        if self.prepared:  # a model need not call every block
            taken = [position for position in taken if self.expert.ids[position] not in self.prepared]
            self.prepared.clear()
        if taken:
            self._position = taken[-1]
            self.blocks_called += len(taken)
            self.blocks_run += 0 if self._skipping else len(taken)
        self._offered = range(0)

    def _run_probe_block(self, position: int, inputs: dict[str, Tensor]) -> Handling:
        self.blocks_run += 1
        if self._skipping or not self.keeps_reference:
            return (yield)
        span = self._probe
        if span is None or not span.flows_into(inputs):  # no residual reaches across a change of streams
            span = self._probe = Span(inputs, self.memory.probe_wiring, self.memory.watch)
        span.before_block()
        output = yield
        span.after_block(position, inputs, tensors_of(output))
        if position == self.config.fn - 1:
            self._decide()  # now, before the loop adds anything to the output
        return output

    def _decide(self) -> None:
        span, self._probe = self._probe, None
        if span is None:
            self.verdict = self.verdict or Verdict(False, Reason.NEW_INPUT)
            return
        wiring = self.memory.probe_wiring = span.close(self.ranks.localize, self.expert.quirk.probe)
        if self.expert.quirk.probe in wiring.streams:
            index = wiring.streams.index(self.expert.quirk.probe)
        else:
            index = max(range(len(span.outputs)), key=lambda i: span.outputs[i].numel())
        after = span.outputs[index]
        before = self._source(span.first_inputs, wiring.sources[index], after)
        before = after.new_zeros(()).expand_as(after) if before is None else before.to(after.device)
        after, before = local(after), local(before, like=after)
        if self.valid_tokens is not None:
            valid = self.valid_tokens()
            after, before = after[..., :valid, :], before[..., :valid, :]
        self.verdict = self.verdict or self._measure(after, before)
        if not self.verdict.skip:
            self.memory.reference.record(self.step, after, less=before)

    def _measure(self, after: Tensor, before: Tensor) -> Verdict:
        """Every rank votes, also one with nothing to compare: it makes all of them compute."""
        stored = self.memory.reference.values
        if stored and stored[0].shape == after.shape and self.memory.spans:
            sums = probe(after, before, stored[0])
            if self.ranks.groups:
                sums = torch.nn.functional.pad(sums, (0, 1))
        else:
            sums = torch.arange(3, device=after.device).eq(2).float()
        change, previous, *must_compute = self.ranks.add_up(sums)
        if any(must_compute):
            return Verdict(False, Reason.NEW_INPUT)
        return decide_by_probe(self.config.threshold, change, previous)

    def _run_middle_block(self, position: int, inputs: dict[str, Tensor]) -> Handling:
        self.blocks_run += 1
        if self._middle is not None and not self._middle.flows_into(inputs):
            self._store_middle()
        if self._middle is None:
            stored = self.memory.spans.get(position)
            self._middle = Span(inputs, stored.wiring if stored else None, self.memory.watch)
            self._middle_start = position
        span = self._middle
        span.before_block()
        output = yield
        span.after_block(position, inputs, tensors_of(output))
        if position not in self.memory.templates:
            template, before = template_of(output), self.memory.templates.get(position - 1)
            same = form_of((template, tensors_of(template))) == form_of((before, tensors_of(before)))
            self.memory.templates[position] = before if same else template
        if position == (span.wiring.last_block if span.wiring else self.expert.size - self.config.bn - 1):
            self._store_middle()
        elif span.wiring and position + 1 < span.wiring.last_block:
            span.before_block()
            self._prepare(range(position + 1, span.wiring.last_block), RUN)
        return output

    def _store_middle(self) -> None:
        span, self._middle = self._middle, None
        if span is None:
            return
        if not span.outputs:
            raise self._other_blocks()
        wiring = span.close(self.ranks.localize, self.expert.quirk.probe)
        stored = self.memory.spans.get(self._middle_start)
        if stored is None or stored.wiring is not wiring:
            depth = self.config.taylor_order + 1 if self.config.forecast == "taylor" else 1
            stored = self.memory.spans[self._middle_start] = Stored(wiring, [History(depth) for _ in span.outputs])
        for residual, output, source in zip(stored.residuals, span.outputs, wiring.sources, strict=True):
            residual.record(self.step, output, less=self._source(span.first_inputs, source, output))

    def _skip_middle_block(self, position: int, block: nn.Module, inputs: dict[str, Tensor]) -> Any:
        """Form the result at a span's first block, and hand it out at its last.

        What the loop adds in between, such as a ControlNet's signal, is in the residual already, and is dropped.
        """
        if self._forecast is None and (stored := self.memory.spans.get(position)):
            self._forecast = stored.wiring.last_block, self._apply(stored, inputs)
        if self._forecast is None or position not in self.memory.templates:
            raise self._other_blocks()
        last_block, tensors = self._forecast
        if position == last_block:
            return self._hand_out(position, block)
        self.offload.skip(block)
        by_shape = {tensor.shape: tensor for tensor in reversed(inputs.values())}

        def placeholder(like: Tensor) -> Tensor:
            found = by_shape.get(like.shape)
            return torch.zeros_like(like, device=tensors[0].device) if found is None else found

        templates, end = self.memory.templates, position + 1
        output = map_tensors(templates[position], placeholder)
        while end < last_block and templates.get(end) is templates[position] and not self.expert.offloads_groups:
            end += 1
        self._prepare(range(position + 1, end), output)
        return output

    def _hand_out(self, position: int, block: nn.Module) -> Any:
        assert self._forecast is not None
        self.offload.skip(block)
        (_, tensors), self._forecast = self._forecast, None
        return fill(self.memory.templates[position], tensors)

    def _apply(self, stored: Stored, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            residual.forecast(
                taylor_weights(residual.steps, self.step),
                plus=self._source(inputs, source, residual.values[0]),
            )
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
            f"{self.expert.name} called its blocks in another way than in the last computed step, on input of the "
            "same shapes. The threshold rule cannot follow that: use DBCacheConfig(speedup=...) for this model"
        )
