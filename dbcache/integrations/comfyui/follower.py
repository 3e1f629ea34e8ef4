"""Telling a request where each of a sampler's model calls lies, and handing it the call's streams."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.experts import plain_expert
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.sigmas import Position, find_step, flow_sigma
from dbcache.config import DBCacheConfig
from dbcache.engine.request import Clock, ModelCall, Request
from dbcache.integrations.comfyui.conds import cond_changes
from dbcache.integrations.comfyui.job import Job
from dbcache.integrations.comfyui.patches import find_ranges
from dbcache.integrations.comfyui.previews import Previews
from dbcache.integrations.comfyui.streams import split, stream_paths, stream_sizes
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.tape import Tape


class Evaluation(NamedTuple):
    """One call of the model, for one or several conds."""

    model: Any
    x: Tensor
    sigma: float
    patches: list[str]
    conditioning: Any
    outputs: int  # each has the shape of x
    compute: Callable[[], list[Tensor]]


class Follower:
    """The part of a run that exists from its first model call, which shows the step that it starts at."""

    def __init__(self, job: Job, config: DBCacheConfig, tape: Tape | None, first_sigma: float) -> None:
        self._job = job
        self.start = find_step(first_sigma, job.levels.tolist()) or 0
        levels = job.levels[self.start :][: job.most_steps + 1]
        sigmas = torch.tensor(levels[:-1], dtype=torch.float32, device="cpu")
        self.position = Position(levels.tolist())
        self.ranges = find_ranges(job, sigmas)
        self._sizes = stream_sizes(job)
        self.previews = Previews(job, self._sizes)
        self._loop = Loop(
            paths=stream_paths(job, levels, self.position.told),
            name=job.name,
            is_known=True,
            jumps=sorted({*cond_changes(job.conds, sigmas), *self._planned_changes(config)}),
            solver=job.name,
            size=sum(self._sizes),
            guidance=job.guidance,
        )
        experts = {id(self): plain_expert("model")}
        self.request = Request(config, Schedule(len(sigmas)), experts, loop=self._loop, tape=tape)

    def move_to(self, sigma: float) -> bool:
        """For the sampler's next call. Returns whether that can be followed."""
        position = self.position
        if not position.move_to(sigma):
            return False
        flow = self._job.is_flow
        length = self._loop.path.weight[position.step]
        moved = flow_sigma(sigma, flow) - flow_sigma(position.told[position.step], flow)
        self.request.clock = Clock(position.step, position.stage, float(moved / length) if length else 0)
        if not position.stage:
            self.previews.open_step()
        return True

    def answer(self, call: Evaluation) -> list[Tensor]:
        """The conds of a call are one batch to the request, since ComfyUI computes them together."""
        computed: list[list[Tensor]] = []
        given: list[tuple[Tensor, ...]] = []

        def compute() -> tuple[Tensor, ...]:
            computed.append(call.compute())
            given.append(split(_joined(computed[0], 0), self._sizes))
            return given[0]

        latents = split(_joined([call.x] * call.outputs, 0), self._sizes)
        arguments = {"x": latents, "model": str(id(call.model)), "patches": call.patches, "conds": call.conditioning}
        with torch.no_grad():
            streams = self.request.on_model_call(ModelCall(self, arguments, None, None, compute))
        if not self.position.stage:
            self.previews.add(streams)
        if given and streams is given[0]:
            return computed[0]
        return list(_joined(streams, 2).reshape(call.outputs, *call.x.shape).unbind())

    def _planned_changes(self, config: DBCacheConfig) -> list[int]:
        """A profile's measured plan comes before a patch that it was measured without."""
        plans = [each.plan for each in config.profile.tunings if each.plan] if config.profile else []
        return [step for step in self.ranges.changes if all(plan[step : step + 1] != "0" for plan in plans)]


def _joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)
