"""`speedup=S`: whole model calls are skipped, on a plan that runs at most 1/S of the blocks."""

import logging
import math
from typing import Any

from torch import Tensor

from dbcache.engine.request import Call, Request
from dbcache.engine.steering import Steering
from dbcache.hooks import Handling
from dbcache.policy import Reason, Verdict
from dbcache.streams import map_tensors, tensors_of

FEWEST_STEPS = 4  # with fewer, even a distilled model gives no picture


class BudgetRule:
    def __init__(self, request: Request, steering: Steering) -> None:
        assert request.config.speedup is not None
        self._request, self._steering, self._speedup = request, steering, request.config.speedup
        self._outputs: dict[tuple[str, str], tuple[object, Any]] = {}  # by expert and branch: its form, its output
        self._computed: list[int] = []
        self._unseen = {expert.name for expert in request.experts.values()}
        self._total_before_step = 0
        steps = request.clock.steps
        self._fewest = min(steps, FEWEST_STEPS)
        affordable = math.floor(steps / self._speedup + 1e-9)
        self._pilot = steering.pilot  # the one that made the plan
        self._plan = self._pilot.plan(max(affordable - self._reserve(), self._fewest), (), 0)
        if affordable < self._fewest:
            request.note(
                f"{steps} steps cannot bear speedup={self._speedup:g}: at least {self._fewest} are computed, which "
                f"gives {steps / self._fewest:.3g}x",
                logging.WARNING,
            )
            self._speedup = steps / self._fewest

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, output in self._outputs.values() for tensor in tensors_of(output))

    def facts(self) -> dict[str, Any]:
        return {"the steps to compute": self._plan}

    def call(self, call: Call) -> Handling:
        request, step, expert = self._request, self._request.clock.step, call.expert
        if call.opens_step:
            self._replan(step)
        stand_in = self._stand_in(call)
        due = step in self._plan if call.opens_step else self._computed[-1:] == [step]
        if not due and stand_in is not None:
            request.record(call, Verdict(True, Reason.PLAN), 0, expert.size)
            return map_tensors(stand_in, Tensor.clone)
        reason = Reason.PLAN if due else Reason.FIRST if expert.name in self._unseen else Reason.NEW_INPUT
        if reason is Reason.NEW_INPUT and request.ranks.groups and not request.ranks.same_input:
            raise ValueError(
                f"the model's input changed shape at step {step}, which the ranks skip without asking each other. "
                "Use the threshold rule, or a request for each shape"
            )
        if call.opens_step:
            self._computed.append(step)
        self._unseen.discard(expert.name)
        output = yield
        self._outputs[expert.name, call.branch] = call.form, map_tensors(output, Tensor.clone)
        request.record(call, Verdict(False, reason), expert.size, expert.size)
        return output

    def forget(self, expert: str) -> None:
        self._outputs = {key: kept for key, kept in self._outputs.items() if key[0] != expert}

    def close(self, *, completed: bool) -> None:
        self._outputs.clear()
        stats = self._request.stats
        if (
            completed
            and stats.blocks_total > stats.blocks_run
            and stats.blocks_run * self._speedup > stats.blocks_total + 1e-6
        ):
            self._request.note(
                f"speedup={self._speedup:g} was missed, because calls that could not be foreseen had to compute",
                logging.WARNING,
            )

    def _stand_in(self, call: Call) -> Any:
        """The branch's last output. For a branch that starts on a skipped step, that of one like it."""
        own = self._outputs.get((call.expert.name, call.branch))
        others = (kept for (expert, _), kept in self._outputs.items() if expert == call.expert.name)
        return next((output for form, output in ([own] if own else others) if form == call.form), None)

    def _reserve(self) -> int:
        """A step for each expert still to come, where the pipeline doesn't tell when."""
        if self._request.schedule.boundary is not None:
            return 0
        return len(self._unseen) - (not self._computed)

    def _replan(self, step: int) -> None:
        """Plan the rest anew if more is known of the model, or if steps cost other than was thought."""
        stats, left = self._request.stats, self._request.clock.steps - step
        cost, self._total_before_step = stats.blocks_total - self._total_before_step, stats.blocks_total
        if cost == 0:
            return
        unspent = (stats.blocks_total + left * cost) / self._speedup - stats.blocks_run
        affordable = math.floor(unspent / cost + 1e-9) - self._reserve()
        more = min(max(affordable, self._fewest - len(self._computed), 0), left)
        if more != sum(planned >= step for planned in self._plan) or self._pilot is not self._steering.pilot:
            self._pilot = self._steering.pilot
            plan = self._pilot.plan(len(self._computed) + more, tuple(self._computed), step)
            self._plan = next(iter(self._request.ranks.gather(plan).values()))  # processors may round differently
