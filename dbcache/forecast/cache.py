"""`speedup=S`: whole model calls are skipped, on a plan that runs at most 1/S of the blocks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call, Expert, Record
from dbcache.adapters.tensors import map_tensors, tensors_of
from dbcache.config import DBCacheConfig
from dbcache.forecast.corrector import Corrector
from dbcache.forecast.plan import best_plan
from dbcache.hooks import Method
from dbcache.masks import fit_mask
from dbcache.stats import Note, Reason, Verdict

FEWEST_STEPS = 3  # with fewer, the picture is poor even from a distilled model
_AMPLE_STEPS = 14  # from here on the other errors are small, and that of skipping the last step would dominate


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
        self._speedup, self._warmup = config.speedup, config.forced_steps
        self._corrector, self._ranks, self._record, self._note = corrector, ranks, record, note
        self._outputs: dict[tuple[str, str], tuple[object, Any]] = {}  # by expert and branch: signature, output
        self._computed: list[int] = []
        self._unseen = {expert.name for expert in experts}
        self._blocks_run = self._blocks_total = self._total_before_step = 0
        self._made_for: object = None  # the prior of the present plan
        schedule = corrector.schedule
        pinned = fit_mask(config.plan, schedule.steps, schedule.order, "plan")
        self._plan = [step for step, computes in enumerate(pinned) if computes] or [0]  # the rest follows step 0
        if self._speedup is not None and schedule.steps / self._speedup + 1e-9 < min(FEWEST_STEPS, schedule.steps):
            text = f"{schedule.steps} steps cannot bear speedup={self._speedup:g}: expect a poor picture"
            note(Note("too_few_steps", f"{text} from fewer than {FEWEST_STEPS} computed steps"))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, output in self._outputs.values() for tensor in tensors_of(output))

    def on_model_call(self, call: Call, run: Method) -> Any:
        step, expert = call.step, call.expert
        if call.opens_step and self._speedup is not None:
            self._replan(step, self._speedup)
        stand_in = self._stand_in(call)
        due = step in self._plan if call.opens_step else self._computed[-1:] == [step]
        if not due and stand_in is not None:
            self._blocks_total += expert.size
            self._record(call, expert.name, Verdict(True, Reason.PLAN), 0, expert.size)
            return map_tensors(stand_in, Tensor.clone)
        reason = Reason.PLAN if due else Reason.FIRST if expert.name in self._unseen else Reason.NEW_INPUT
        if reason is Reason.NEW_INPUT and self._ranks.groups and not self._ranks.same_input:
            raise ValueError(
                f"the model's input changed shape at step {step}, which the ranks skip without asking each other. "
                "Use the threshold rule, or a request for each shape"
            )
        if call.opens_step:
            self._computed.append(step)
        self._unseen.discard(expert.name)
        output = run()
        self._outputs[expert.name, call.branch] = call.signature, map_tensors(output, Tensor.clone)
        self.on_bypass(call)
        self._record(call, expert.name, Verdict(False, reason), expert.size, expert.size)
        return output

    def on_bypass(self, call: Call) -> None:
        """Charge a computed call to the budget."""
        self._blocks_run += call.expert.size
        self._blocks_total += call.expert.size

    def forget(self, expert: Expert) -> None:
        self._outputs = {key: kept for key, kept in self._outputs.items() if key[0] != expert.name}

    def close(self, *, completed: bool) -> None:
        self._outputs.clear()
        if self._speedup is None or not completed:
            return
        if self._computed[: self._warmup] != list(range(min(self._warmup, self._corrector.schedule.steps))):
            self._note(Note("warmup_cut", f"warmup={self._warmup} was cut short, to hold speedup={self._speedup:g}"))
        if self._blocks_total < self._blocks_run * self._speedup - 1e-6:
            text = f"speedup={self._speedup:g} was missed, because calls that could not be foreseen had to compute"
            self._note(Note("speedup_missed", text))

    def _stand_in(self, call: Call) -> Any:
        """The branch's last output. For a branch that starts on a skipped step, that of one like it."""
        own = self._outputs.get((call.expert.name, call.branch))
        others = (kept for (expert, _), kept in self._outputs.items() if expert == call.expert.name)
        return next((output for signature, output in ([own] if own else others) if signature == call.signature), None)

    def _replan(self, step: int, speedup: float) -> None:
        """After the first step, plan the rest. Plan anew if the expert, or a step's cost, changes unforeseen."""
        corrector = self._corrector
        steps, prior = corrector.schedule.steps, corrector.prior
        cost, self._total_before_step = self._blocks_total - self._total_before_step, self._blocks_total
        if cost == 0 or not self._computed:
            return
        unspent = (self._blocks_total + (steps - step) * cost) / speedup - self._blocks_run
        reserve = len(self._unseen) if corrector.schedule.boundary is None else 0  # each expert's first step computes
        count = min(max(math.floor(unspent / cost + 1e-9) - reserve, 0), steps - step)
        if count == sum(planned >= step for planned in self._plan) and prior is self._made_for:
            return
        required = [prior.switch or 0, *range(self._warmup)]  # the most needed first
        if corrector.solver is None or corrector.solver.weight is None or len(self._computed) + count >= _AMPLE_STEPS:
            required.append(steps - 1)  # nothing mends the error of a skipped last step
        if corrector.schedule.order == 2:
            required += [steps - 1, steps - 2]  # Heun's last correction is a large one
        plan = best_plan(prior, self._computed[-1], step, count, required)
        self._plan, self._made_for = next(iter(self._ranks.gather(plan).values())), prior  # ranks may differ in size
