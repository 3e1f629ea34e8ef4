"""A request is one denoising loop. It owns every cached tensor, and hands each model call to one of the two caches.

Most hosts get their requests through `enable_cache` and `Cache.request`. One that has no module to hook makes a
`Request` itself, and calls `move_to` as each step begins, `on_model_call` for each call, and `close` at the end.
`denoiser.py` is the smallest example. Hosts belong in `integrations/`.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call, Expert, check_latent, plain_expert
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import latent_of
from dbcache.adapters.timesteps import TimestepReader
from dbcache.blockcache.cache import BlockCache
from dbcache.config import DBCacheConfig
from dbcache.config.model import plain_values
from dbcache.engine.abandoned import LatentCheck, SchedulerCheck
from dbcache.engine.calls import CallNamer, ModelCall, uncached_call
from dbcache.engine.clock import MAX_BRANCHES, Clock
from dbcache.engine.loops import LoopReader
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Decision, Note, Reason, Stats, Verdict, logger
from dbcache.stepcache.cache import StepCache
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.payback import ThresholdPayback
from dbcache.stepcache.recording import Recording

_CONTROLNET = plain_expert("controlnet")
_NOT_FINITE = Note(
    "probe_not_finite", "the probe saw NaN or infinity, or a residual of zero, so those steps were computed"
)
_STUCK = Note(
    "steps_not_marked",
    "every call counted as step 0, so none was skipped. Call scheduler.step, or cache.step(i) if you gave steps= or "
    f"sigmas=. A step may have up to {MAX_BRANCHES} calls",
)


class OpenCall(NamedTuple):
    """A call whose step and branch are known, and which has no output yet."""

    call: Call
    uncached: Reason | None  # why neither cache may skip or store it


class Request:
    def __init__(
        self,
        config: DBCacheConfig,
        schedule: Schedule,
        experts: Mapping[int, Expert],
        *,
        ranks: SyncGroup = SyncGroup(),  # noqa: B008 (it is frozen)
        valid_tokens: Callable[[], int] | None = None,
        timesteps: TimestepReader | None = None,
        loop: Loop | None = None,
        recording: Recording | None = None,
        may_be_abandoned: bool = False,
    ) -> None:
        """With no `with` block or pipeline call around it, a request `may_be_abandoned` without a sign."""
        self.schedule = schedule
        self.clock = Clock()
        self.stats = Stats(schedule.steps, config=plain_values(config))
        self.notes: list[Note] = []  # as in the stats, but with whether each is a warning
        self._experts = experts
        self._ranks = ranks
        self._is_trial = recording is not None
        self._began = time.perf_counter()
        self._expert: Expert | None = None  # of the latest step's first call
        self._answered: int | None = None  # the step of the latest call, if that returned
        self._off = Reason.DISABLED  # why there is no cache
        self._cache: BlockCache | StepCache | None = None
        self._payback: ThresholdPayback | None = None
        self._reader: LoopReader | None = None
        facts = config.model_dump(mode="json") | {"the number of steps": schedule.steps}
        if ranks.groups:  # it waits for the device
            facts["the second expert's first step"] = schedule.switch()
        try:
            if config.enabled and (config.skips_steps or config.payback):
                self._reader = LoopReader(schedule, loop, timesteps or TimestepReader(), self.note)
            if self._reader is not None and config.skips_steps:
                recording = recording if recording is not None and recording.claim() else None
                loop = self._reader.loop
                self._cache = StepCache(config, loop, experts.values(), ranks, recording, self._record, self.note)
            elif config.enabled:
                self._cache = BlockCache(config, experts.values(), schedule, ranks, valid_tokens, self._record)
                self._payback = None if self._reader is None else ThresholdPayback(self._reader.loop, ranks, self.note)
        except ValueError as error:
            ranks.require_same(facts | {"an error": str(error)})  # no rank may leave before the others know
            raise
        ranks.require_same(facts | {"an error": None})
        self._namer = CallNamer(watches_for_changes=self._reader is not None)
        self._loop_check: SchedulerCheck | LatentCheck | None = None
        if may_be_abandoned and config.enabled and schedule.scheduler is not None:
            self._loop_check = SchedulerCheck(schedule)
        elif may_be_abandoned and isinstance(self._cache, StepCache):
            self._loop_check = LatentCheck()

    @property
    def step_cache(self) -> StepCache | None:
        """None under the threshold rule, and once the request runs uncached."""
        return self._cache if isinstance(self._cache, StepCache) else None

    @property
    def skips_steps(self) -> bool:
        return isinstance(self._cache, StepCache)

    def move_to(self, step: int, stage: int = 0, part: float = 0) -> None:
        """The host says that a step begins, or a further `stage` of it, which lies `part` of the way to the next."""
        self.clock = Clock(step, stage, part)

    def is_expert(self, model: object) -> bool:
        return id(model) in self._experts

    def on_model_call(self, given: ModelCall) -> Any:
        if not self.is_expert(given.model):
            return self._on_controlnet_call(given)
        return self.answer(self.open_call(given), given.run)

    def open_call(self, given: ModelCall) -> OpenCall:
        """The first half of an expert's call, for a host that must know whether it `skips` before it can run it."""
        expert = self._experts[id(given.model)]
        arguments = {name: value for name, value in given.arguments.items() if name not in expert.quirk.scratch}
        given = given._replace(arguments=arguments)
        clock = self.clock
        writes = expert.writes_cache(arguments)
        latent = latent_of(arguments)
        is_foreign = not writes and self._is_foreign(given.timestep, latent)
        if self._cache is not None and clock.step == 0:
            check_latent(expert, latent)
        if clock.awaits_first_call and not writes:
            self._follow_expert(expert)
        place = clock.count(expert.name, given.branch, writes=writes)
        if self._cache is None or writes or clock.has_too_many_calls:
            call = uncached_call(given, expert, clock, place)
        else:
            call = self._name(given, expert)
            call = replace(call, is_new=True) if is_foreign else call
            self._open_step_at(call, given)
        self._answered = None
        return OpenCall(call, self._why_uncached(writes=writes, foreign=is_foreign))

    def skips(self, opened: OpenCall) -> bool:
        """Whether `answer` will do without the model."""
        return opened.uncached is None and isinstance(self._cache, StepCache) and self._cache.skips(opened.call)

    def answer(self, opened: OpenCall, run: Method) -> Any:
        """The second half: the call's output. `run` gives the model's own."""
        call = opened.call
        cache = self._cache
        if cache is None or opened.uncached is not None:
            is_stuck = opened.uncached is Reason.TOO_MANY_CALLS and cache is not None and call.step == 0
            if is_stuck:
                self.note(_STUCK)
            output = self._compute(call, run, opened.uncached or self._off)
            if is_stuck and self.skips_steps:  # the others would use up the budget
                self.stop_caching(Reason.TOO_MANY_CALLS)
        else:
            output = cache.on_model_call(call, run)
            held = cache.nbytes
            if self._payback is not None:
                output = self._payback.correct(call, output, skipped=self.stats.decisions[-1].skipped)
                held += self._payback.outputs.nbytes
            self.stats.bytes_held = max(self.stats.bytes_held, held)
        self._answered = call.step
        return output

    def on_scheduler_step(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        """A scheduler is only read: its arguments and its result stay as they are."""
        if self._reader is not None:
            self._reader.on_scheduler_step(args, kwargs)
        result = method(*args, **kwargs)
        if isinstance(self._loop_check, SchedulerCheck):
            self._loop_check.stepped(args[2] if len(args) > 2 else kwargs.get("sample"), result)
        return result

    def repeats_first_call(self, given: ModelCall) -> bool:
        """Whether a call has the conditioning of the step's first."""
        return self._namer.repeats_first(given)

    def cannot_follow(self, problem: str) -> None:
        """From here on, skipped steps are plain reuse."""
        if self._reader is not None:
            self._reader.cannot_follow(problem)

    def stop_caching(self, reason: Reason = Reason.UNFOLLOWED) -> None:
        """From here on, every call computes."""
        if self._cache is not None:
            self._cache.close(completed=False)
            self._cache = None
            self._off = reason

    def note(self, note: Note) -> None:
        """Say something in the stats and the log, once."""
        if not self.stats.add(note):
            return
        self.notes.append(note)
        if self._ranks.logs and not self._is_trial:
            logger.log(logging.WARNING if note.warns else logging.INFO, note.text)

    def close(self) -> None:
        """Free every tensor, and finish the stats."""
        cache = self._cache
        payback = self._payback
        self._cache = None
        self._payback = None
        self._loop_check = None
        self._namer = CallNamer(watches_for_changes=False)
        self.stats.completed = self._answered == self.schedule.steps - 1
        self.stats.seconds = time.perf_counter() - self._began
        if cache is None:
            return
        if self._answered == 0 and self.clock.step == 0 and self.clock.calls.total() > 3:  # more than guidance makes
            self.note(_STUCK)
        if self.stats.completed and (why := self.stats.why_nothing_was_skipped()):
            self.note(Note("nothing_skipped", why))  # first, since it explains the cache's own notes
        cache.close(completed=self.stats.completed)
        if payback is not None:
            payback.outputs.close(completed=self.stats.completed)
        if self._ranks.logs:
            logger.debug("%s", self.stats)

    def _on_controlnet_call(self, given: ModelCall) -> Any:
        step_cache = self.step_cache
        if step_cache is None or torch.is_grad_enabled() or self.clock.has_too_many_calls:
            return given.run()
        call = self._name(given, _CONTROLNET)
        self._open_step_at(call, given)
        return step_cache.on_controlnet_call(call, given.run)

    def _why_uncached(self, *, writes: bool, foreign: bool) -> Reason | None:
        if self._cache is None:
            return self._off
        if torch.is_grad_enabled():
            return Reason.GRADIENTS
        if writes:
            return Reason.SIDE_EFFECT
        if self.clock.has_too_many_calls:
            return Reason.TOO_MANY_CALLS
        if foreign and isinstance(self._cache, BlockCache):
            return Reason.NEW_BRANCH
        return None

    def _is_foreign(self, timestep: Tensor | None, latent: Tensor | None) -> bool:
        if self._loop_check is None:
            return False
        shared = latent if self._ranks.same_input else None  # all ranks must come to the same answer
        return self._loop_check.is_foreign(self.clock.step, self.clock.calls.total(), shared, timestep)

    def _follow_expert(self, expert: Expert) -> None:
        """At a step's first call."""
        before = self._expert
        self._expert = expert
        if before is None or before is expert or self._cache is None:
            return
        self._cache.hand_over(before, expert)
        if self._payback is not None:
            self._payback.outputs.hand_over(before.name, expert.name)
        if self._reader is not None:
            self._reader.expert_changes(self.clock.step)

    def _name(self, given: ModelCall, expert: Expert) -> Call:
        step_cache = self.step_cache
        ignored = [] if step_cache is None else step_cache.not_conditioning(given.arguments)
        return self._namer.name(given, expert, self.clock, ignored)

    def _open_step_at(self, call: Call, given: ModelCall) -> None:
        """Learn of the loop from a call. At a step's first, the cache decides whether the step computes."""
        if self._reader is None or call.stage:
            return
        if call.expert is not _CONTROLNET:
            is_first = self.clock.calls.total() == 1
            self._reader.on_model_call(call.step, is_first, given.timestep, _rows_of(call.arguments))
        listener = self.step_cache or self._payback
        if call.opens_step and listener is not None:
            listener.open_step(call, self._reader.loop)

    def _compute(self, call: Call, run: Method, reason: Reason) -> Any:
        """A call that neither cache may skip or store."""
        if self._cache is not None:
            self._cache.on_bypass(call, reason)
        self._record(call, call.expert.name, Verdict(False, reason), call.expert.size, call.expert.size)
        return run()

    def _record(self, call: Call, name: str, verdict: Verdict, blocks_run: int, blocks_total: int) -> None:
        branch = f"{call.branch}+{call.stage}" if call.stage else call.branch
        self.stats.decisions.append(Decision(call.step, name, branch, *verdict))
        self.stats.blocks_run += blocks_run
        self.stats.blocks_total += blocks_total
        if verdict.reason is Reason.NOT_FINITE:
            self.note(_NOT_FINITE)


def _rows_of(arguments: Mapping[str, Any]) -> int:
    """The batch size, if the latent is a tensor with a batch axis."""
    latent = latent_of(arguments)
    return len(latent) if latent is not None and any(latent is each for each in arguments.values()) else 0
