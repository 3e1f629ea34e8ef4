"""A request is one denoising loop. It owns every cached tensor, and hands each model call to one of the two caches."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call, Expert, check_latent, plain_expert
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import latent_of, signature_of
from dbcache.adapters.timesteps import TimestepReader
from dbcache.blockcache.cache import BlockCache
from dbcache.config import DBCacheConfig
from dbcache.config.model import plain_values
from dbcache.engine.branches import Branches
from dbcache.engine.loops import LoopReader
from dbcache.engine.trail import Continuity, Trail
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Decision, Note, Reason, Stats, Verdict, logger
from dbcache.stepcache.cache import StepCache
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.payback import Payback
from dbcache.stepcache.recording import Recording

# More calls than this in one step are steps that we fail to see, and each would hold tensors of its own.
MAX_BRANCHES = 16
_CONTROLNET = plain_expert("controlnet")
_NOT_FINITE = Note(
    "probe_not_finite", "the probe saw NaN or infinity, or a residual of zero, so those steps were computed"
)
_STUCK = Note(
    "steps_not_marked",
    "every call counted as step 0, so none was skipped. Call scheduler.step, or cache.step(i) if you gave steps= or "
    f"sigmas=. A step may have up to {MAX_BRANCHES} calls",
)


class ModelCall(NamedTuple):
    model: object  # an expert, or else a ControlNet
    arguments: Mapping[str, Any]  # by name
    timestep: Tensor | None
    branch: str | None  # the pipeline's name for it
    run: Method


class OpenCall(NamedTuple):
    """A call whose step and branch are known, and which has no output yet."""

    call: Call
    uncached: Reason | None  # why neither cache may skip or store it


@dataclass
class Clock:
    """Where a request is: its step, counted from 0 over those that run, and the model calls made there."""

    step: int = 0
    stage: int = 0  # above 0 for a sampler's further calls within the step
    part: float = 0  # of the way to the next step
    calls: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by expert and branch name
    writes: int = 0  # the calls that write a KV cache
    is_open: bool = False  # whether a branch has been called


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
        standing: bool = False,
    ) -> None:
        """A `standing` request has no block of code around it, to tell its calls from others."""
        self.schedule = schedule
        self.clock = Clock()
        self.stats = Stats(schedule.steps, config=plain_values(config))
        self._experts = experts
        self._ranks = ranks
        self._is_trial = recording is not None
        self._began = time.perf_counter()
        self._expert: Expert | None = None  # of the latest step's first call
        self._answered = -1  # the step of the latest call, if that returned
        self._changed = False  # whether the branches or their conditioning have, since the last step opened
        self._off = Reason.DISABLED  # why there is no cache
        self._cache: BlockCache | StepCache | None = None
        self._payback: Payback | None = None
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
                self._payback = None if self._reader is None else Payback(self._reader.loop, ranks, self.note)
        except ValueError as error:
            ranks.require_same(facts | {"an error": str(error)})  # no rank may leave before the others know
            raise
        ranks.require_same(facts | {"an error": None})
        self._branches = Branches(watches=self._reader is not None)
        self._trail: Trail | Continuity | None = None
        if standing and config.enabled and schedule.scheduler is not None:
            self._trail = Trail(schedule)
        elif standing and isinstance(self._cache, StepCache):
            self._trail = Continuity()

    @property
    def skips_steps(self) -> bool:
        return isinstance(self._cache, StepCache)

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
        writes = expert.writes_cache(arguments)
        latent = latent_of(arguments)
        foreign = not writes and self._is_foreign(given.timestep, latent)
        if self._cache is not None and self.clock.step == 0:
            check_latent(expert, latent)
        if not (writes or self.clock.calls or self.clock.stage or self.clock.writes):
            self._follow_expert(expert)
        call = self._identify(expert, given, arguments, writes=writes, foreign=foreign)
        self._answered = -1
        return OpenCall(call, self._why_uncached(writes=writes, foreign=foreign))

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
        if isinstance(self._trail, Trail):
            self._trail.stepped(args[2] if len(args) > 2 else kwargs.get("sample"), result)
        return result

    def repeats_first_call(self, given: ModelCall) -> bool:
        """Whether a call has the conditioning of the step's first."""
        return self._branches.repeats_first(given.branch, given.arguments)

    def cannot_follow(self, problem: str) -> None:
        """From here on, skipped steps are plain reuse."""
        if self._reader is not None:
            self._reader.cannot_follow(problem)

    def require(self, step: int, *, turns: bool = False) -> None:
        """Have a step that has not opened yet compute, within the budget. Unlike at a jump, the forecast goes on.

        If the latent `turns` there, as when guidance sets in, the computed steps lie closer for a while.
        """
        if isinstance(self._cache, StepCache):
            self._cache.require(step, turns=turns)

    def paybacks(self) -> list[Tensor | None]:
        """What each stream's outputs carry in this step, for a host that shows them or hands them on."""
        return self._cache.paybacks() if isinstance(self._cache, StepCache) else []

    def check_budget(self) -> None:
        """For a host that cannot tell which call of the last step is the last."""
        if isinstance(self._cache, StepCache):
            self._cache.check_budget()

    def stop_caching(self, reason: Reason = Reason.UNFOLLOWED) -> None:
        """From here on, every call computes."""
        if self._cache is not None:
            self._cache.close(completed=False)
            self._cache = None
            self._off = reason

    def note(self, note: Note) -> None:
        """Say something in the stats and the log, once."""
        if self.stats.add(note) and self._ranks.logs and not self._is_trial:
            logger.log(logging.WARNING if note.warns else logging.INFO, note.text)

    def close(self) -> None:
        """Free every tensor, and finish the stats."""
        cache = self._cache
        payback = self._payback
        self._cache = self._payback = self._trail = None
        self._branches = Branches(watches=False)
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
        if not isinstance(self._cache, StepCache) or torch.is_grad_enabled() or self.clock.calls.total() > MAX_BRANCHES:
            return given.run()
        return self._cache.on_controlnet_call(self._name(_CONTROLNET, given, given.arguments, False), given.run)

    def _why_uncached(self, *, writes: bool, foreign: bool) -> Reason | None:
        if self._cache is None:
            return self._off
        if torch.is_grad_enabled():
            return Reason.GRADIENTS
        if writes:
            return Reason.SIDE_EFFECT
        if self.clock.calls.total() > MAX_BRANCHES:
            return Reason.TOO_MANY_CALLS
        if foreign and isinstance(self._cache, BlockCache):
            return Reason.NEW_BRANCH
        return None

    def _is_foreign(self, timestep: Tensor | None, latent: Tensor | None) -> bool:
        if self._trail is None:
            return False
        shared = latent if self._ranks.same_input else None  # all ranks must come to the same answer
        return self._trail.is_foreign(self.clock.step, self.clock.calls.total(), shared, timestep)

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

    def _identify(
        self, expert: Expert, given: ModelCall, arguments: Mapping[str, Any], *, writes: bool, foreign: bool
    ) -> Call:
        """A call that writes a KV cache is no branch, and nor is one of too many."""
        clock = self.clock
        name = given.branch or str(clock.calls[expert.name, given.branch])
        if writes:
            clock.writes += 1
        else:
            clock.calls[expert.name, given.branch] += 1
        if self._cache is None or writes or clock.calls.total() > MAX_BRANCHES:
            return Call(expert, clock.step, clock.stage, clock.part, name, arguments, None, False, True, False)
        return self._name(expert, given, arguments, foreign)

    def _name(self, expert: Expert, given: ModelCall, arguments: Mapping[str, Any], foreign: bool) -> Call:
        """Find a call's branch. The first call of a step opens it."""
        clock = self.clock
        opens_stage = not clock.is_open
        opens_step = opens_stage and not clock.stage
        clock.is_open = True
        if opens_stage:
            self._changed |= self._branches.next_step()
        signature = signature_of(arguments), torch.is_inference_mode_enabled()
        ignored = self._cache.not_conditioning(arguments) if isinstance(self._cache, StepCache) else []
        name, is_new = self._branches.identify(expert.name, given.branch, arguments, signature, ignored)
        call = Call(
            expert=expert,
            step=clock.step,
            stage=clock.stage,
            part=clock.part,
            branch=name,
            arguments=arguments,
            signature=signature,
            opens_stage=opens_stage,
            is_new=is_new or foreign,
            after_change=self._changed,
        )
        if self._reader is not None and not clock.stage:
            if expert is not _CONTROLNET:
                self._reader.on_model_call(clock.step, clock.calls.total() == 1, given.timestep, _rows_of(arguments))
            listener = self._cache if isinstance(self._cache, StepCache) else self._payback
            if opens_step and listener is not None:
                listener.open_step(call, self._reader.loop)
        if opens_step:
            self._changed = False
        return call

    def _compute(self, call: Call, run: Method, reason: Reason) -> Any:
        """A call that neither cache may skip or store."""
        if self._cache is not None:
            self._cache.on_bypass(call)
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
