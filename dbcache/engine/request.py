"""A request is one denoising loop. It owns every cached tensor, and hands each model call to one of the two caches."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call, Expert, check_latent
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.tensors import latent_of, signature_of
from dbcache.blockcache.cache import BlockCache
from dbcache.config import DBCacheConfig
from dbcache.config.model import plain_values
from dbcache.engine.branches import Branches
from dbcache.engine.trail import Trail
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Decision, Note, Reason, Stats, Verdict, logger
from dbcache.stepcache.cache import StepCache
from dbcache.stepcache.corrector import Corrector
from dbcache.stepcache.steering import Steering
from dbcache.stepcache.tape import recording

# More calls than this in one step are steps that we fail to see, and each would hold tensors of its own.
MAX_BRANCHES = 16
_NOT_FINITE = Note(
    "probe_not_finite", "the probe saw NaN or infinity, or a residual of zero, so those steps were computed"
)
_STUCK = Note(
    "steps_not_marked",
    "every call counted as step 0, so none was skipped. Call scheduler.step, or cache.step(i) if you gave steps=",
)


class ModelCall(NamedTuple):
    model: nn.Module
    arguments: Mapping[str, Any]  # by name
    timestep: Tensor | None
    branch: str | None  # the pipeline's name for it
    run: Method


@dataclass
class Clock:
    """A request's step, counted from 0 over those that run, and the model calls made in it."""

    step: int = 0
    calls: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by expert and branch name
    writes: int = 0  # the calls that write a KV cache


class Request:
    def __init__(
        self,
        config: DBCacheConfig,
        schedule: Schedule,
        experts: Mapping[int, Expert],
        ranks: SyncGroup,
        valid_tokens: Callable[[], int] | None,
        *,
        standing: bool,
    ) -> None:
        """A `standing` request has no block of code around it, to tell its calls from others."""
        self.schedule, self.clock, self.stats = schedule, Clock(), Stats(schedule.steps, config=plain_values(config))
        self._experts, self._ranks, self._tape = experts, ranks, recording.get()
        self._began = time.perf_counter()
        self._expert: Expert | None = None  # of the latest step's first call
        self._skipped: dict[int, bool] = {}  # for each step, whether any of its calls was
        self._branch_rows = 0  # the batch sizes of the first step's calls, added up
        self._answered = -1  # the step of the latest call, if that returned
        self._cache: BlockCache | StepCache | None = None
        self.corrector: Corrector | None = None
        facts = config.model_dump(mode="json") | {"the number of steps": schedule.steps}
        if ranks.groups:  # it waits for the device
            facts["the second expert's first step"] = schedule.switch()
        try:
            if config.enabled and (config.skips_steps or config.payback):
                steering = Steering(config, schedule.steps, self.note, self._tape)
                self.corrector = Corrector(schedule, steering, self._skipped, ranks, self.note)
            if self.corrector is not None and config.skips_steps:
                self._cache = StepCache(config, experts.values(), self.corrector, ranks, self._record, self.note)
            elif config.enabled:
                self._cache = BlockCache(config, experts.values(), schedule, ranks, valid_tokens, self._record)
        except ValueError as error:
            ranks.require_same(facts | {"an error": str(error)})  # no rank may leave before the others know
            raise
        ranks.require_same(facts | {"an error": None})
        self._branches = Branches(watches=self.corrector is not None)
        self._trail = Trail(schedule) if standing and config.enabled and schedule.scheduler is not None else None

    def on_model_call(self, given: ModelCall) -> Any:
        expert, clock, run, after_write = self._experts[id(given.model)], self.clock, given.run, self.clock.writes > 0
        arguments = {name: value for name, value in given.arguments.items() if name not in expert.quirk.scratch}
        writes, latent = expert.writes_cache(arguments), latent_of(arguments)
        foreign = not writes and self._is_foreign(given.timestep, latent)
        call = self._identify(expert, given.branch, arguments, writes=writes, foreign=foreign)
        self._answered = -1
        if self._cache is not None and clock.step == 0:
            check_latent(expert, latent)
            if latent is not None and not writes:
                self._branch_rows += len(latent)
                if self.corrector is not None:  # for a loop with no scheduler to tell it
                    self.corrector.size = latent.shape[1:].numel()
        if self._cache is not None and call.opens_step and not after_write:
            self._open_step(self._cache, expert)
        if self._cache is None:
            output = self._compute(call, run, Reason.DISABLED)
        elif torch.is_grad_enabled():
            output = self._compute(call, run, Reason.GRADIENTS)
        elif writes:
            output = self._compute(call, run, Reason.SIDE_EFFECT)
        elif clock.calls.total() > MAX_BRANCHES:
            if clock.step == 0:
                self.note(_STUCK)
            output = self._compute(call, run, Reason.TOO_MANY_CALLS)
        elif foreign and isinstance(self._cache, BlockCache):
            output = self._compute(call, run, Reason.NEW_BRANCH)
        else:
            output = self._cache.on_model_call(call, run)
            held = self._cache.nbytes + (self.corrector.nbytes if self.corrector else 0)
            self.stats.bytes_held = max(self.stats.bytes_held, held)
        self._answered = call.step
        return output

    def on_scheduler_step(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        sample = args[2] if len(args) > 2 else kwargs.get("sample", ())
        result = (
            self._correct(self.corrector, sample, method, args, kwargs) if self.corrector else method(*args, **kwargs)
        )
        if self._trail is not None:
            self._trail.stepped(sample, result)
        return result

    def _correct(self, corrector: Corrector, sample: Any, method: Method, args: Args, kwargs: Kwargs) -> Any:
        if self._ranks.any(self._branches.changed):
            corrector.jump(self.clock.step)
        if self.clock.step == 0:
            in_one_batch = torch.is_tensor(sample) and self._branch_rows in (2 * len(sample), 3 * len(sample))
            corrector.guided = self.schedule.guided or self.clock.calls.total() > 1 or in_one_batch
            # Some loops step one sample's tokens, and add the batch's axis for the model alone.
            only_tokens = torch.is_tensor(sample) and sample.ndim == 2 and 0 < self._branch_rows < len(sample)
            corrector.batched = not only_tokens
        return corrector.step(method, args, kwargs)

    def note(self, note: Note) -> None:
        """Say something in the stats and the log, once."""
        if self.stats.add(note) and self._ranks.logs and self._tape is None:  # a trial is not the user's request
            logger.log(logging.WARNING if note.warns else logging.INFO, note.text)

    def close(self) -> None:
        """Free every tensor, and finish the stats."""
        cache, self._cache, self._trail = self._cache, None, None
        if self.corrector is not None:
            self.stats.estimated_error = self.corrector.steering.estimated_error
            self.corrector.close()
        self.stats.completed = self._answered == self.schedule.steps - 1
        self.stats.seconds = time.perf_counter() - self._began
        if cache is None:
            return
        if self._answered == 0 and self.clock.step == 0 and self.clock.calls.total() > 3:  # more than guidance makes
            self.note(_STUCK)
        if self.stats.completed and (why := self.stats.why_nothing_was_skipped()):
            self.note(Note("nothing_skipped", why))  # first, since it explains the cache's own notes
        if self.corrector is not None and self.stats.completed and any(self._skipped.values()):
            self.corrector.check_it_stepped()
        cache.close(completed=self.stats.completed)
        if self._ranks.logs:
            logger.debug("%s", self.stats)

    def _is_foreign(self, timestep: Tensor | None, latent: Tensor | None) -> bool:
        if self._trail is None:
            return False
        shared = latent if self._ranks.same_input else None  # all ranks must come to the same answer
        return self._trail.is_foreign(self.clock.step, self.clock.calls.total(), shared, timestep)

    def _identify(
        self, expert: Expert, label: str | None, arguments: Mapping[str, Any], *, writes: bool, foreign: bool
    ) -> Call:
        """A call that writes a KV cache is no branch, and nor is one of too many."""
        clock, branches = self.clock, self._branches
        signature = signature_of(arguments), torch.is_inference_mode_enabled()
        opens_step, after_change = not clock.calls, False
        name, is_new = label or str(clock.calls[expert.name, label]), True
        if writes:
            clock.writes += 1
        else:
            clock.calls[expert.name, label] += 1
        if self._cache is not None and not writes and clock.calls.total() <= MAX_BRANCHES:
            after_change = opens_step and branches.next_step()
            name, is_new = branches.identify(expert.name, label, arguments, signature)
        return Call(expert, clock.step, name, signature, opens_step, is_new or foreign, after_change)

    def _open_step(self, cache: BlockCache | StepCache, expert: Expert) -> None:
        if self._expert is not None and self._expert is not expert:
            cache.forget(self._expert)
            if self.corrector is not None:
                self.corrector.expert_changes(self.clock.step)
        self._expert = expert

    def _compute(self, call: Call, run: Method, reason: Reason) -> Any:
        """A call that neither cache may skip or store."""
        if self._cache is not None:
            self._cache.on_bypass(call)
        self._record(call, call.expert.name, Verdict(False, reason), call.expert.size, call.expert.size)
        return run()

    def _record(self, call: Call, name: str, verdict: Verdict, blocks_run: int, blocks_total: int) -> None:
        self._skipped[call.step] = self._skipped.get(call.step, False) or verdict.skip
        self.stats.decisions.append(Decision(call.step, name, call.branch, *verdict))
        self.stats.blocks_run += blocks_run
        self.stats.blocks_total += blocks_total
        if verdict.reason is Reason.NOT_FINITE:
            self.note(_NOT_FINITE)
