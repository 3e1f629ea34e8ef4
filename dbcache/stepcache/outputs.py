"""A request's model outputs: each one that the loop steps on is a stream, and anything else is stored as it is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call
from dbcache.adapters.tensors import fill, latent_of, tensors_of
from dbcache.forecast.batch import Batch
from dbcache.forecast.first_step import FirstStep
from dbcache.forecast.forecaster import BranchKey
from dbcache.forecast.path import Path
from dbcache.forecast.prior import Prior
from dbcache.stats import Note
from dbcache.stepcache.layout import Layout, UnmatchedOutput, find_layouts
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.ranks import Agreement, Ranks
from dbcache.stepcache.recording import Recording
from dbcache.stepcache.stream import ComputedStep, Sketches, Stream

_NOT_AS_ASSUMED = (
    "the latent did not move as a flow model's does over these sigmas. Pass the loop's scheduler as scheduler=, or "
    "its sigmas as cache.request(sigmas=), or wrap the function that gives x0 in dbcache.cached_denoiser"
)
_NO_LATENT = (
    "the model's output has the layout of none of its inputs, and is no flow's v. Enable a module that takes and "
    "returns tensors of the latent's shape, or wrap the function that gives x0 in dbcache.cached_denoiser"
)
_EDITED = Note("forecast_fell_back", "the loop edited the latent within a gap, so that gap was not paid back", False)
_REUSED = Note("output_reused", "an output is not stepped on as a latent is, so it is reused and not forecast", False)


class Stored(NamedTuple):
    """A branch's last computed output."""

    signature: object  # of the call's arguments
    template: Any  # what its streams replace is on the meta device
    layouts: list[Layout]


class Outputs:
    def __init__(self, loop: Loop, group: SyncGroup, recording: Recording | None, note: Callable[[Note], None]) -> None:
        self.stored: dict[BranchKey, Stored] = {}
        self.problem: str | None = None  # why they are only reused
        self._loop = loop
        self.ranks = Ranks(group, loop.path.steps)
        self._recording = recording
        self._note = note
        self._streams: dict[tuple[int, int], Stream] = {}  # by their place among the outputs, and their size
        self._layouts: dict[tuple[int, int], Layout] = {}  # as in the latest step's first call
        self._branches: dict[BranchKey, None] = {}  # of the latest step, in the order of their calls
        self._step = -1  # of the latest call
        self._first_size = 0
        self._unmatched: UnmatchedOutput | None = None  # until the first step has been checked

    @property
    def size(self) -> int:
        """The values in one whole sample."""
        return max(round((self._loop.size or self._first_size) * self.ranks.shards), 1)

    @property
    def path(self) -> Path:
        """The first stream's, with what its first step has shown."""
        return next((stream.path for stream in self._streams.values()), self._loop.path)

    @property
    def batch(self) -> Batch:
        return next((stream.forecaster.batch for stream in self._streams.values()), Batch())

    @property
    def nbytes(self) -> int:
        held = [tensor for each in self.stored.values() for tensor in tensors_of(each.template) if not tensor.is_meta]
        histories = [each for stream in self._streams.values() for each in stream.forecaster.histories.values()]
        return sum(tensor.nbytes for tensor in {*held, *(tensor for each in histories for tensor in each.tensors)})

    def latents_in(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        return [tensor for layout in self._layouts.values() for tensor in layout.latent_tensors(arguments)]

    def set_loop(self, loop: Loop) -> None:
        if loop is not self._loop:
            self._loop = loop
            for (index, _), stream in self._streams.items():
                stream.forecaster.set_path(self._path_of(index), self.size)
        self.problem = self.problem or loop.problem

    def open_step(self, call: Call, plan: Sequence[int], *, is_new_plan: bool, changed: bool) -> Agreement:
        """Agree with the other ranks, and learn from how the latent has moved since the last step."""
        layouts = [self._layouts.get(key) for key in self._streams]
        latents = [None if layout is None else layout.latent(call.arguments) for layout in layouts]
        sketches = list(map(Stream.take_sketches, self._streams.values(), latents))
        if self._unmatched is not None:
            self._unmatched.add_latent(latent_of(call.arguments))
        agreed = self.ranks.agree(changed, plan, sketches, is_new=is_new_plan)
        self._observe(sketches, agreed.sketches, call.step)
        return agreed

    def after_first_step(self, next_computed: int, mix: Sequence[float]) -> None:
        for (index, _), stream in self._streams.items():
            stream.after_first_step(next_computed, () if index else mix)

    def blend(self, call: Call, output: Any, share: Tensor) -> Any:
        """The block cache's `output`, moved towards the forecast by a `share` for each sample."""
        tensors = tensors_of(output)
        for stream, layout in self.enter_call(call, self.stored[call.key].layouts):
            given = layout.input_of(call)
            forecast, v = stream.forecaster.forecast(given, stream.trust)
            stream.watch_skipped(given, v)
            weight = stream.forecaster.batch.for_rows(share, forecast)
            layout.write(tensors, layout.output(tensors).to(forecast.dtype).lerp(forecast, weight.to(forecast)))
        return fill(output, tensors)

    def rows_of(self, call: Call, output: Any) -> Tensor | None:
        """The first stream of an output, with a row for each sample and branch."""
        tensors = tensors_of(output)
        return next((layout.output(tensors) for layout in self._layouts_of(call, tensors)), None)

    def learn(self, call: Call, output: Any, step: ComputedStep | None) -> Any:
        """From a computed call. Returns its output with the payback. Where none is due, that is `output` itself."""
        given = tensors_of(output)
        layouts = self._layouts_of(call, given)
        if self._step < 0:
            self._begin(call, layouts, given)
        if step is not None and self.problem is not None:
            step = step._replace(jumps=True, mix=())
        tensors = list(given)
        kept = list(given)
        for index, (stream, layout) in enumerate(self.enter_call(call, layouts, given)):
            own_step = step._replace(mix=()) if index and step else step  # a profile measures the first stream
            rows = stream.learn(layout.input_of(call), layout.output(given), own_step)
            if rows is not None:
                layout.write(tensors, rows)
            for place in layout.outputs:
                if given[place].shape == layout.shape:
                    kept[place] = torch.empty_like(given[place], device="meta")
        kept = [tensor if tensor.is_meta else tensor.clone() for tensor in kept]
        self.stored[call.key] = Stored(call.signature, fill(output, kept), layouts)
        return output if all(new is old for new, old in zip(tensors, given, strict=True)) else fill(output, tensors)

    def paybacks(self) -> list[Tensor | None]:
        """For each stream, what the latest step's outputs carry. The rows are in the order of the calls."""
        return [stream.payback_in(list(self._branches)) for stream in self._streams.values()]

    def hand_over(self, old: str, new: str) -> None:
        """The next expert's branches go on from the moves of the last one's."""
        own = [name for expert, name in self._branches if expert == old]
        # Branches that the pipeline does not name are numbered in the order of their first calls.
        names = {(old, name): (new, str(place) if name.isdigit() else name) for place, name in enumerate(own)}
        names |= {key: key for key in self._branches if key[0] != old and key not in names.values()}
        self.stored = {key: each for key, each in self.stored.items() if names.get(key) == key}
        for stream in self._streams.values():
            stream.forecaster.rename(names)

    def close(self, *, completed: bool) -> None:
        if completed and self._recording is not None:
            sketches = [stream.take_sketches(None) for stream in self._streams.values()]
            agreed = self.ranks.agree(False, (), sketches, is_new=False)
            self._observe(sketches, agreed.sketches, self._step + 1)
        shares = [stream.least_share for stream in self._streams.values() if stream.least_share is not None]
        if completed and any(not share.is_meta and (share < 0.5).any() for share in shares):
            self._note(_EDITED)
        self.stored = {}
        self._streams = {}

    def _begin(self, call: Call, layouts: Sequence[Layout], outputs: Sequence[Tensor]) -> None:
        self._first_size = layouts[0].size if layouts else 1
        if len(self._loop.paths) > max(len(layouts), 1) and not self._loop.is_known:
            raise ValueError(
                f"sigmas has {len(self._loop.paths)} lists, but the model has {len(layouts)} outputs with the shape of "
                "an input. Give one list, or one for each of those outputs"
            )
        with_values = [output for output in outputs if output.is_floating_point() and output.numel()]
        if sum(len(layout.outputs) for layout in layouts) < len(with_values):
            self._note(_REUSED)
        if layouts and layouts[0].argument is None:
            self._unmatched = UnmatchedOutput(call.step, layouts[0].output(outputs), latent_of(call.arguments))
        found = [(layout.latent(call.arguments), layout.output(outputs)) for layout in layouts]
        rows = [output if latent is None else latent for latent, output in found]
        self.ranks.meet(rows, outputs[0].device, records=self._recording is not None)

    def _observe(self, own: Sequence[Sketches | None], joined: Sequence[Sketches | None], next_step: int) -> None:
        """`joined` has the sketches of all ranks, or None where theirs did not fit together."""
        is_first_step = not any(stream.observer for stream in self._streams.values())
        first: FirstStep | None = None  # what the first stream has shown, if it begins now
        for place, ((index, _), stream) in enumerate(self._streams.items()):
            sketches = joined[place]
            available = sketches or own[place]
            if stream.observer is None and available is not None:
                if place == 0:
                    first = self._read_first_stream(stream, available)
                    sketches = self._begin_stream(stream, first, available, is_first_stream=True)
                else:
                    found = self._read_other_stream(stream, index, available if first and first.uses_output else None)
                    sketches = self._begin_stream(stream, found, available, is_first_stream=False)
                if not is_first_step:
                    stream.after_first_step(next_step, ())
            if sketches is not None:
                stream.observe(sketches, next_step)

    def _begin_stream(self, stream: Stream, found: FirstStep, sketches: Sketches, *, is_first_stream: bool) -> Sketches:
        converted = stream.begin(found, sketches)
        if stream.is_reused and is_first_stream:
            self.problem = self.problem or (_NOT_AS_ASSUMED if sketches.before.numel() else _NO_LATENT)
        elif stream.is_reused:
            self._note(_REUSED)
        return converted

    def _read_first_stream(self, stream: Stream, sketches: Sketches) -> FirstStep:
        found = stream.read_first_step(sketches)
        unmatched = self._unmatched
        self._unmatched = None
        return found._replace(fits=unmatched.is_v(found.path) if unmatched else found.fits or self._loop.is_known)

    def _read_other_stream(self, stream: Stream, index: int, sketches: Sketches | None) -> FirstStep:
        """What the first stream predicts is the best guess. Its sigmas need not be right, but it must be stepped on."""
        own = self._path_of(index)
        is_told = own.prediction is not self._loop.path.prediction and self._loop.is_known
        sketches = None if is_told else sketches
        stream.forecaster.set_path(own if is_told else replace(own, prediction=self.path.prediction), self.size)
        found = stream.read_first_step(sketches)
        path = replace(found.path, adds_noise=self.path.adds_noise or self._path_of(index).adds_noise)
        return found._replace(path=path, fits=sketches is None or bool(found.uses_output))

    def _layouts_of(self, call: Call, outputs: Sequence[Tensor]) -> list[Layout]:
        stored = self.stored.get(call.key)
        shapes = [tensor.shape for tensor in outputs]
        if stored and stored.signature == call.signature and [t.shape for t in tensors_of(stored.template)] == shapes:
            return stored.layouts
        return find_layouts(call.arguments, outputs, has_one_path=len(self._loop.paths) == 1)

    def enter_call(
        self, call: Call, layouts: Sequence[Layout], outputs: Sequence[Tensor] = ()
    ) -> list[tuple[Stream, Layout]]:
        """Note a call, and give its streams with their layouts. A computed call's `outputs` may begin new ones."""
        keyed = {(index, layout.size): layout for index, layout in enumerate(layouts)}
        if call.step != self._step:
            self._step = call.step
            self._layouts = keyed
            self._branches = {}
        self._branches[call.key] = None
        for key, layout in keyed.items():
            if key not in self._streams:
                prior = Prior(self._path_of(key[0]), self.size)
                recording = None if self._streams else self._recording
                self._streams[key] = Stream(prior, call.step, layout.size, outputs[layout.outputs[0]].device, recording)
        return [(self._streams[key], layout) for key, layout in keyed.items()]

    def _path_of(self, index: int) -> Path:
        paths = self._loop.paths
        return paths[index] if index < len(paths) else paths[0]
