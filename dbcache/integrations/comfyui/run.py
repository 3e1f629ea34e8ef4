"""One run of a sampler under the node: whether it can be followed, and what the user is told."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dbcache.config import DBCacheConfig
from dbcache.config.model import unless_switched_off
from dbcache.integrations.comfyui.caches import BlockWatch
from dbcache.integrations.comfyui.follower import Evaluation, Follower
from dbcache.integrations.comfyui.job import Job
from dbcache.integrations.comfyui.report import Report
from dbcache.integrations.comfyui.sampling import weights_of
from dbcache.stats import Note, logger
from dbcache.stepcache.profiles import outside_floor
from dbcache.stepcache.recording import Recording

_OTHER_CACHE = "another node skips the model's work too. Remove or bypass that cache, or DBCache"
_OFF_COURSE = "it called the model at sigma {:.3g}, far from its schedule. For a speedup, choose euler or dpmpp_2m"
_PARTS = "it calls the model on tiles or at another size. DBCache follows Tiled Diffusion and context windows"
_RESAMPLES = (
    "it tries several latents at one sigma, as LanPaint does under a mask, and needs the model's own answer to each. "
    "For a speedup, lower its steps"
)
_GRADIENTS = "it needs the model's gradients, which a forecast lacks"
_NOT_REACHED = "none of its model calls went through ComfyUI's wrappers. Use one of ComfyUI's own sampler nodes"


class Run:
    """Whatever it cannot follow is passed on untouched."""

    def __init__(self, job: Job, config: DBCacheConfig, recording: Recording | None) -> None:
        self._job = job
        self._config = unless_switched_off(config)
        self._recording = recording
        self.report = Report(job.name)
        self.watch = BlockWatch(job.options)
        self.is_in_call = False  # whether an outer seam has taken the present model call
        self._follower: Follower | None = None
        self._is_following = self._config.enabled
        self._is_in_guider = False
        self._sigma: float | None = None  # of the sampler's latest call
        self._is_located = True  # whether that call has reached the model
        self._first_call: Evaluation | None = None  # until the sampler's second
        self._progress: int | None = None  # as last reported
        self._reports = 0  # since the last model call
        if why := job.why_uncached():
            self._give_up(why)
        elif config.floor and (checked_with := config.floor.difference(weights_of(job.guider))):
            self._is_following = False
            self._note(outside_floor(f"the floor was checked with {checked_with}"))

    @contextmanager
    def guider_call(self, sigma: Any) -> Iterator[None]:
        """The model calls within it are the guidance branches of one call of the sampler's."""
        is_nested = self._is_in_guider
        if self._is_following and not is_nested:
            if self._follower is not None and not self._is_located:
                self._give_up(_OTHER_CACHE)
            self._sigma = None if sigma is None else float(torch.as_tensor(sigma).flatten()[0])
            self._is_located = False
        self._is_in_guider = True
        try:
            yield
        finally:
            self._is_in_guider = is_nested

    def on_model_call(self, call: Evaluation) -> list[Tensor]:
        self.report.calls += 1
        follower = self._locate(call) if self._is_following else None
        computed: list[list[Tensor]] = []
        with_gradients = torch.is_grad_enabled()

        def compute() -> list[Tensor]:
            self.report.calls_made += 1
            with torch.set_grad_enabled(with_gradients), self.watch.watching(call.model, (call.model, *call.patches)):
                computed.append(call.compute())
            return computed[0]

        self.is_in_call = True
        try:
            if follower is None:
                self.report.calls_made += 1
                return call.compute()
            outputs = follower.answer(call._replace(compute=compute))
        finally:
            self.is_in_call = False
        if not computed and not follower.position.stage:
            self.report.skipped_steps.add(follower.start + follower.position.step)
        if computed and self.watch.saw_cache:
            self._give_up(_OTHER_CACHE)
            return computed[0]
        return outputs

    def on_progress(self, step: int, x0: Tensor) -> Tensor:
        """Returns the x0 to show."""
        follower = self._follower
        if follower is None or not self._is_following:
            return x0
        if step != self._progress:
            self._progress = step
            self._reports += 1
            follower.position.report()
        step_cache = follower.request.step_cache
        return follower.previews.without_payback(x0, [] if step_cache is None else step_cache.paybacks())

    def finish(self) -> None:
        """After the sampler has returned."""
        follower = self._follower
        if follower is None:
            self._give_up(_NOT_REACHED)
        elif self._is_following:
            self._note_what_was_missed(follower)

    def close(self) -> None:
        """Free every tensor. A traceback would keep them."""
        if self._follower is not None:
            self._follower.request.close()
            self.report.notes += self._follower.request.notes
        self._follower = None
        self._first_call = None
        self._is_following = False

    def _locate(self, call: Evaluation) -> Follower | None:
        if self._sigma is None or (not self._is_in_guider and call.sigma != self._sigma):
            self._sigma = call.sigma
            self._is_located = False
        if self._follower is None:
            self._follower = Follower(self._job, self._config, self._recording, self._sigma)
        noise = self._job.noise
        if call.x.shape[1:] != noise.shape[1:] or len(call.x) % len(noise):
            self._give_up(_PARTS)
        elif call.x.requires_grad and torch.is_grad_enabled():
            self._give_up(_GRADIENTS)
        elif not self._is_located and self._resamples(call):
            self._give_up(_RESAMPLES)
        elif self._reports > 1:
            self._give_up(_OTHER_CACHE)
        elif not self._is_located and not self._follower.move_to(self._sigma):
            self._give_up(_OFF_COURSE.format(self._sigma))
        self._is_located = True
        self._reports = 0
        return self._follower if self._is_following else None

    def _resamples(self, call: Evaluation) -> bool:
        """Whether the sampler's second call has the first one's sigma, but another latent."""
        first = self._first_call
        self._first_call = call._replace(x=call.x.clone()) if self.report.calls == 1 else None
        return first is not None and first.sigma == call.sigma and not torch.equal(first.x, call.x)

    def _give_up(self, why: str) -> None:
        """Compute every call from now on."""
        if not self._is_following:
            return
        self._is_following = False
        where = ""
        if self._follower is not None:
            self._follower.request.stop_caching()
            if self.report.calls_made < self.report.calls - 1 or self.report.skipped_steps:
                where = f" from step {self._follower.start + self._follower.position.step}"
        self._note(Note("uncached_sampler", f"{self._job.name} runs uncached{where}, since {why}"))

    def _note_what_was_missed(self, follower: Follower) -> None:
        report = self.report
        steps = follower.position.step + 1
        speedup = self._config.speedup
        if steps < follower.request.stats.steps and speedup and report.calls_made * speedup > report.calls:
            text = f"speedup={speedup:g} was missed, because {self._job.name} stopped after {steps} of its "
            text += f"{follower.request.stats.steps} steps. Give it only the sigmas that it runs, with SplitSigmas"
            self._note(Note("speedup_missed", text))
        changes = follower.ranges.of_model
        if late := {name for step, name in changes.items() if follower.start + step in report.skipped_steps}:
            text = f"{' and '.join(sorted(late))} started or ended at a skipped step, so it may have acted late"
            self._note(Note("patch_late", f"{text}. Lower the speedup, or calibrate with it"))
        if follower.ranges.unseen and report.skipped_steps:
            names = " and ".join(sorted(set(follower.ranges.unseen)))
            text = f"DBCache cannot see whether {names} has a range of steps. If so, it starts and ends at the next "
            self._note(Note("patch_unseen", text + "computed step", warns=False))

    def _note(self, note: Note) -> None:
        self.report.notes.append(note)
        if self._recording is None:
            logger.log(logging.WARNING if note.warns else logging.INFO, note.text)
