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
from dbcache.hooks import Method
from dbcache.stats import Note, Reason, Verdict

FEWEST_STEPS = 4  # with fewer, even a distilled model gives no picture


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
        assert config.speedup is not None
        self._speedup, self._corrector, self._ranks = config.speedup, corrector, ranks
        self._record, self._note = record, note
        self._outputs: dict[tuple[str, str], tuple[object, Any]] = {}  # by expert and branch: signature, output
        self._computed: list[int] = []
        self._unseen = {expert.name for expert in experts}
        self._blocks_run = self._blocks_total = self._total_before_step = 0
        steps = corrector.schedule.steps
        self._fewest = min(steps, FEWEST_STEPS)
        affordable = math.floor(steps / self._speedup + 1e-9)
        self._pilot = corrector.pilot  # the one that made the plan
        self.plan = self._pilot.plan(max(affordable - self._reserve(), self._fewest), (), 0)
        if affordable < self._fewest:
            text = (
                f"{steps} steps cannot bear speedup={self._speedup:g}: at least {self._fewest} are computed, which "
                f"gives {steps / self._fewest:.3g}x"
            )
            note(Note("too_few_steps", text))
            self._speedup = steps / self._fewest

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, output in self._outputs.values() for tensor in tensors_of(output))

    def on_model_call(self, call: Call, run: Method) -> Any:
        step, expert = call.step, call.expert
        if call.opens_step:
            self._replan(step)
        stand_in = self._stand_in(call)
        due = step in self.plan if call.opens_step else self._computed[-1:] == [step]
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
        if completed and self._blocks_run < self._blocks_total < self._blocks_run * self._speedup - 1e-6:
            text = f"speedup={self._speedup:g} was missed, because calls that could not be foreseen had to compute"
            self._note(Note("speedup_missed", text))

    def _stand_in(self, call: Call) -> Any:
        """The branch's last output. For a branch that starts on a skipped step, that of one like it."""
        own = self._outputs.get((call.expert.name, call.branch))
        others = (kept for (expert, _), kept in self._outputs.items() if expert == call.expert.name)
        return next((output for signature, output in ([own] if own else others) if signature == call.signature), None)

    def _reserve(self) -> int:
        """A step for each expert still to come, where the pipeline doesn't tell when."""
        if self._corrector.schedule.boundary is not None:
            return 0
        return len(self._unseen) - (not self._computed)

    def _replan(self, step: int) -> None:
        """Plan the rest anew if more is known of the model, or if steps cost other than was thought."""
        left = self._corrector.schedule.steps - step
        cost, self._total_before_step = self._blocks_total - self._total_before_step, self._blocks_total
        if cost == 0:
            return
        unspent = (self._blocks_total + left * cost) / self._speedup - self._blocks_run
        affordable = math.floor(unspent / cost + 1e-9) - self._reserve()
        more = min(max(affordable, self._fewest - len(self._computed), 0), left)
        if more != sum(planned >= step for planned in self.plan) or self._pilot is not self._corrector.pilot:
            self._pilot = self._corrector.pilot
            plan = self._pilot.plan(len(self._computed) + more, tuple(self._computed), step)
            self.plan = next(iter(self._ranks.gather(plan).values()))  # processors may round differently
