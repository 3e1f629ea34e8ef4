"""`speedup=S`: whole model calls are skipped, on a plan that runs at most 1/S of the blocks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call, Expert, Record
from dbcache.adapters.tensors import map_tensors, tensors_of
from dbcache.config import DBCacheConfig
from dbcache.hooks import Method
from dbcache.masks import fit_mask
from dbcache.stats import Note, Reason, Verdict
from dbcache.stepcache.corrector import Corrector
from dbcache.stepcache.outputs import OutputPayback

_CAUSES = {
    Reason.FIRST: "each expert's first step computes",
    Reason.NEW_INPUT: "a call with an input of another shape computes",
    Reason.NEW_BRANCH: "a step with a new branch or other conditioning computes",
    Reason.SIDE_EFFECT: "calls that write a cache or carry gradients compute",
}


class StepCache:
    def __init__(
        self,
        config: DBCacheConfig,
        experts: Iterable[Expert],
        corrector: Corrector,
        ranks: SyncGroup,
        record: Record,
        note: Callable[[Note], None],
    ) -> None:
        self._corrector, self._ranks, self._record, self._note = corrector, ranks, record, note
        steps = corrector.schedule.steps
        self._warmup = config.forced_steps
        self._outputs: dict[tuple[str, str], tuple[object, Any]] = {}  # by expert and branch: signature, output
        self._paybacks: dict[tuple[str, str], OutputPayback] = {}  # they serve where no scheduler steps
        self._computed: list[int] = []
        self._unseen = {expert.name for expert in experts}
        self._unplanned: dict[Reason, None] = {}  # why calls computed against the plan
        self._blocks_run = self._blocks_total = self._total_before_step = 0
        self._made_for: object = None  # the path of the present plan
        pinned = fit_mask(config.plan, steps, corrector.schedule.order, "plan")
        self._plan = [step for step, computes in enumerate(pinned) if computes] or [0]  # the rest follows step 0

    @property
    def _speedup(self) -> float | None:
        return self._corrector.steering.speedup

    @property
    def nbytes(self) -> int:
        stored = sum(tensor.nbytes for _, output in self._outputs.values() for tensor in tensors_of(output))
        return stored + sum(payback.nbytes for payback in self._paybacks.values())

    def on_model_call(self, call: Call, run: Method) -> Any:
        step, expert = call.step, call.expert
        if call.opens_step:
            if self._speedup:
                self._replan(step, self._speedup, call.after_change)
            if step in self._plan or self._ranks.any(call.is_new):
                self._computed.append(step)
        signature, stored = self._outputs.get((expert.name, call.branch), (call.signature, None))
        computes = self._computed[-1:] == [step]
        if not computes and not call.is_new and stored is not None:
            self._blocks_total += expert.size
            self._record(call, expert.name, Verdict(True, Reason.PLAN), 0, expert.size)
            return map_tensors(stored, Tensor.clone)
        if step in self._plan:
            reason = Reason.PLAN
        elif self._computed[-1:] == [step] and (expert.name in self._unseen or self._corrector.path.switch == step):
            reason = Reason.FIRST
        else:
            reason = Reason.NEW_BRANCH if signature == call.signature else Reason.NEW_INPUT
        if reason is Reason.NEW_INPUT and not computes and not self._ranks.same_input and self._ranks.groups:
            raise ValueError(
                f"the model's input changed shape at step {step}, which the ranks skip without asking each other. "
                "Use the threshold rule, or a request for each shape"
            )
        self._unseen.discard(expert.name)
        output, kept = self._paid_back(call, stored, run())
        self._outputs[expert.name, call.branch] = call.signature, map_tensors(kept, Tensor.clone)
        self._charge(call, reason)
        self._record(call, expert.name, Verdict(False, reason), expert.size, expert.size)
        return output

    def on_bypass(self, call: Call) -> None:
        self._outputs.pop((call.expert.name, call.branch), None)
        self._charge(call, Reason.SIDE_EFFECT)

    def forget(self, expert: Expert) -> None:
        self._outputs = {key: kept for key, kept in self._outputs.items() if key[0] != expert.name}
        self._paybacks = {key: kept for key, kept in self._paybacks.items() if key in self._outputs}

    def close(self, *, completed: bool) -> None:
        self._outputs, self._paybacks = {}, {}
        if not self._speedup or not completed:
            return
        if self._computed[: self._warmup] != list(range(min(self._warmup, self._corrector.schedule.steps))):
            self._note(Note("warmup_cut", f"warmup={self._warmup} was cut short, to hold speedup={self._speedup:g}"))
        if self._blocks_total < self._blocks_run * self._speedup - 1e-6:
            causes = " and ".join(_CAUSES[reason] for reason in self._unplanned)
            first = _CAUSES[Reason.FIRST] if len(self._computed) == 1 else "the later steps made fewer calls"
            self._note(Note("speedup_missed", f"speedup={self._speedup:g} was missed, because {causes or first}"))

    def _paid_back(self, call: Call, stored: Any, output: Any) -> tuple[Any, Any]:
        """The output to return, and the one to reuse."""
        key = call.expert.name, call.branch
        if call.is_new or stored is None or not self._corrector.is_passed_by:
            self._paybacks[key] = OutputPayback(call.step)
            return output, output
        return self._paybacks[key].update(self._corrector.prior, call.step, stored, output)

    def _charge(self, call: Call, reason: Reason) -> None:
        self._blocks_run += call.expert.size
        self._blocks_total += call.expert.size
        if reason is not Reason.PLAN:
            self._unplanned[reason] = None

    def _replan(self, step: int, speedup: float, after_change: bool) -> None:
        """After the first step, plan the rest. Plan anew after whatever was not foreseen."""
        corrector = self._corrector
        steps, path, solver = corrector.schedule.steps, corrector.path, corrector.solver
        cost, self._total_before_step = self._blocks_total - self._total_before_step, self._blocks_total
        if cost == 0 or not self._computed:
            return
        unspent = (self._blocks_total + (steps - step) * cost) / speedup - self._blocks_run
        reserve = len(self._unseen) if corrector.schedule.boundary is None else 0  # each expert's first step computes
        count = min(max(math.floor(unspent / cost + 1e-9) - reserve, 0), steps - step)
        unfinished = after_change and self._computed[-1] < step - 1  # it showed only after a call had been skipped
        holds = count == sum(planned >= step for planned in self._plan) and path is self._made_for and not unfinished
        if not self._ranks.any(not holds):
            return
        required = [path.switch or 0, step * unfinished, *range(min(self._warmup, steps))]  # the most needed first
        if solver is None:
            required.append(steps - 1)  # no forecast mends the error of a skipped last step
        if corrector.schedule.order == 2:
            required += [steps - 1, steps - 2]  # Heun's last correction is a large one
        plan = corrector.steering.plan(corrector.prior, self._computed[-1], step, count, required)
        self._plan, self._made_for = next(iter(self._ranks.gather(plan).values())), path  # ranks may differ in size
