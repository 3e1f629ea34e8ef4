"""Telling a request where each of a sampler's model calls lies, and handing it the call's streams."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.experts import Expert, plain_expert
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.sigmas import SamplerTracker, find_step, flow_sigma
from dbcache.config import DBCacheConfig
from dbcache.engine.calls import ModelCall
from dbcache.engine.request import Request
from dbcache.integrations.comfyui.conds import cond_changes
from dbcache.integrations.comfyui.job import Job
from dbcache.integrations.comfyui.patches import find_ranges
from dbcache.integrations.comfyui.previews import Previews
from dbcache.integrations.comfyui.streams import split, stream_paths, stream_sizes
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.recording import Recording

_FIRST = plain_expert("model")
_ALONGSIDE = replace(plain_expert("batch"), stacks=())  # it has no blocks of its own to count


class Evaluation(NamedTuple):
    """One call of the model, for one or several conds."""

    model: Any
    x: Tensor
    sigma: float
    patches: list[str]
    conds: dict[int, Any]  # what each is conditioned on, by its place in the call
    compute: Callable[[], list[Tensor]]  # gives an x0 for each


class Follower:
    """The part of a run that exists from its first model call, which shows the step that it starts at."""

    def __init__(self, job: Job, config: DBCacheConfig, recording: Recording | None, first_sigma: float) -> None:
        self._job = job
        self.start = find_step(first_sigma, job.levels.tolist()) or 0
        levels = job.levels[self.start :][: job.most_steps + 1]
        sigmas = torch.tensor(levels[:-1], dtype=torch.float32, device="cpu")
        self.position = SamplerTracker(levels.tolist())
        self.ranges = find_ranges(job, sigmas)
        self._sizes = stream_sizes(job)
        self.previews = Previews(job, self._sizes)
        self._loop = Loop(
            paths=stream_paths(job, levels, self.position.told),
            name=job.name,
            is_known=True,
            jumps=sorted({*cond_changes(job.conds, sigmas), *_unless_measured(self.ranges.of_model, config)}),
            solver=job.name,
            size=sum(self._sizes),
            guidance=job.guidance,
        )
        experts = {id(each): each for each in (_FIRST, _ALONGSIDE)}
        self.request = Request(config, Schedule(len(sigmas)), experts, loop=self._loop, recording=recording)
        for step in _unless_measured(self.ranges.of_guidance, config):
            self._require(step)
        self._places: list[int] = []  # of the conds in the latest step's first call

    def move_to(self, sigma: float) -> bool:
        """For the sampler's next call. Returns whether that can be followed."""
        position = self.position
        if not position.move_to(sigma):
            return False
        flow = self._job.is_flow
        length = self._loop.path.weight[position.step]
        moved = flow_sigma(sigma, flow) - flow_sigma(position.told[position.step], flow)
        self.request.move_to(position.step, position.stage, float(moved / length) if length else 0)
        if not position.stage:
            self.previews.open_step()
        return True

    def _require(self, step: int, *, turns: bool = False) -> None:
        if self.request.step_cache is not None:
            self.request.step_cache.require(step, turns=turns)

    def answer(self, call: Evaluation) -> list[Tensor]:
        """Each cond is a guidance branch. ComfyUI computes those of one call together, so the first bears the cost."""
        request = self.request
        if not (request.clock.stage or request.clock.is_open):
            if self._places and self._places != list(call.conds):
                self._require(request.clock.step, turns=len(call.conds) > len(self._places))
            self._places = list(call.conds)
        outputs = functools.cache(call.compute)
        latents = split(call.x, self._sizes)
        answers = []
        for index, (place, conds) in enumerate(call.conds.items()):
            arguments = {"x": latents, "model": str(id(call.model)), "patches": call.patches, "conds": conds}
            expert = _ALONGSIDE if index else _FIRST
            answers.append(self._answer_branch(expert, place, arguments, lambda index=index: outputs()[index]))
        return [each.reshape(call.x.shape) for each in answers]

    def _answer_branch(
        self, expert: Expert, place: int, arguments: dict[str, Any], compute: Callable[..., Tensor]
    ) -> Tensor:
        call = ModelCall(expert, arguments, None, str(place), lambda: split(compute(), self._sizes))
        with torch.no_grad():
            streams: tuple[Tensor, ...] = self.request.on_model_call(call)
        if not self.position.stage:
            self.previews.add(streams)
        return streams[0] if len(streams) == 1 else torch.cat(streams, 2)


def _unless_measured(steps: Iterable[int], config: DBCacheConfig) -> list[int]:
    """A profile's measured plan comes before a range that it was measured without."""
    plans = [each.plan for each in config.profile.tunings if each.plan] if config.profile else []
    return [step for step in steps if all(plan[step : step + 1] != "0" for plan in plans)]
