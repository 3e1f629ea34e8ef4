"""One denoising loop: its clock, its stats, and the rule that decides its model calls."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from dbcache.adapters.models import Expert, check_latent
from dbcache.adapters.schedulers import Schedule
from dbcache.clock import Clock
from dbcache.config import DBCacheConfig
from dbcache.distributed import Ranks
from dbcache.engine.steering import Steering
from dbcache.hooks import Handling
from dbcache.policy import Reason, Verdict
from dbcache.stats import Decision, Stats
from dbcache.streams import form_of, named_tensors

logger = logging.getLogger("dbcache")

# More calls than this in one step are steps that we fail to see, and each would hold tensors of its own.
MAX_BRANCHES = 16


@dataclass(frozen=True)
class Call:
    """One call of an expert."""

    expert: Expert
    branch: str
    form: object  # of its arguments; stored results serve only calls of the same form
    opens_step: bool


class Rule(Protocol):
    @property
    def nbytes(self) -> int: ...
    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on, beside the config."""

    def call(self, call: Call) -> Handling: ...
    def forget(self, expert: str) -> None: ...
    def close(self, *, completed: bool) -> None: ...


class Request:
    def __init__(
        self,
        config: DBCacheConfig,
        schedule: Schedule,
        experts: Mapping[int, Expert],
        ranks: Ranks,
        make_rule: Callable[["Request"], Rule],
        make_steering: Callable[..., Steering],
    ) -> None:
        self.config, self.schedule, self.experts, self.ranks = config, schedule, experts, ranks
        self.clock = Clock(schedule.steps)
        self.stats = Stats(schedule.steps)
        self._leading: Expert | None = None
        self._rule: Rule | None = None
        self._skipped: bool | None = None  # whether any call of this step was; None before the first
        self.steering: Steering | None = None
        if config.enabled and (config.speedup is not None or config.payback):
            self.steering = make_steering(schedule, config.profile, self.note)
        facts = config.model_dump(mode="json") | {"the number of steps": schedule.steps}
        if ranks.groups:  # it waits for the device
            facts["the second expert's first step"] = schedule.switch()
        try:
            self._rule = make_rule(self) if config.enabled else None
        except ValueError as error:
            ranks.require_same(facts | {"an error": str(error)})  # no rank may leave before the others know
            raise
        ranks.require_same(facts | {"an error": None} | (self._rule.facts() if self._rule else {}))

    def call(self, model: nn.Module, name: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Handling:
        expert = self.experts[id(model)]
        opens_step = self.clock.calls == 0
        form = form_of(args), form_of(kwargs), torch.is_inference_mode_enabled()
        call = Call(expert, self.clock.branch(expert.name, name), form, opens_step)
        if self._rule is None:
            return (yield from self._compute(call, Reason.DISABLED))
        if not self.stats.decisions:
            check_latent(expert, next(iter(named_tensors(expert.parameters, args, kwargs).values()), None))
        if opens_step:
            if self._leading not in (None, expert):
                self._rule.forget(self._leading.name)
                if self.steering is not None:
                    self.steering.expert_changes(self.clock.step)
            self._leading = expert
            if self.steering is not None:
                self.steering.open_step(self.clock.step, self.ranks)
        if torch.is_grad_enabled():
            return (yield from self._compute(call, Reason.GRADIENTS))
        if expert.writes_cache(args, kwargs):
            return (yield from self._compute(call, Reason.SIDE_EFFECT))
        if self.clock.calls > MAX_BRANCHES:
            return (yield from self._compute(call, Reason.TOO_MANY_CALLS))
        output = yield from self._rule.call(call)
        if self.steering or not self.stats.decisions[-1].skipped:  # a skip stores nothing
            held = self._rule.nbytes + (self.steering.nbytes if self.steering else 0)
            self.stats.bytes_held = max(self.stats.bytes_held, held)
        return output

    def step(self, args: list[Any], kwargs: dict[str, Any], proceed: Handling) -> Handling:
        """Handles the scheduler's `step`."""
        skipped, self._skipped = self._skipped, None
        if self.steering is None:
            return proceed
        return self.steering.step(self.clock.step, None if skipped is None else not skipped, args, kwargs, proceed)

    def record(self, call: Call, verdict: Verdict, blocks_run: int, blocks_total: int) -> None:
        decision = Decision(
            self.clock.step, call.expert.name, call.branch, verdict.skip, verdict.reason, verdict.difference
        )
        self.stats.decisions.append(decision)
        self._skipped = bool(self._skipped) or verdict.skip
        self.stats.blocks_run += blocks_run
        self.stats.blocks_total += blocks_total
        if verdict.reason is Reason.NOT_FINITE:
            self.note(
                "the probe saw NaN or infinity, or a residual of zero, so those steps were computed", logging.WARNING
            )

    def note(self, text: str, level: int = logging.INFO) -> None:
        """Say something in the stats and the log, once."""
        if text not in self.stats.notes:
            self.stats.notes.append(text)
            if self.ranks.logs:
                logger.log(level, text)

    def close(self, *, completed: bool) -> None:
        """Free every tensor."""
        if self.steering is not None:
            self.steering.close()
        rule, self._rule = self._rule, None
        if rule is None:
            return
        rule.close(completed=completed)
        planned = all(decision.reason is Reason.PLAN for decision in self.stats.decisions)  # as asked, or as warned
        if completed and not planned and (why := self.stats.why_nothing_was_skipped()):
            self.note(why, logging.WARNING)
        if self.ranks.logs:
            logger.debug("%s", self.stats)

    def _compute(self, call: Call, reason: Reason) -> Handling:
        self.record(call, Verdict(False, reason), call.expert.size, call.expert.size)
        return (yield)
