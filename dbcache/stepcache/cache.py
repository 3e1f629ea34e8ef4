"""The step cache: whole model calls are skipped, on a plan, and their outputs are forecast.

The request calls `open_step` at each step's first call, and then `on_model_call` for every call. At a computed step
the model runs, and each of its outputs goes into the history of a `Forecaster`. At a skipped step that history gives
the output. A stream is an output that the loop steps on, such as the video or the audio. The payback is a
shift of the latent that undoes the error of the last skipped steps. It is spread over the next outputs.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call, Expert, Record
from dbcache.adapters.tensors import fill, tensors_of
from dbcache.config import DBCacheConfig
from dbcache.config.rules import BUDGETS
from dbcache.hooks import Method
from dbcache.stats import Note, Reason, Verdict
from dbcache.stepcache.controlnet import ControlNet
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.outputs import Outputs
from dbcache.stepcache.planner import Planner
from dbcache.stepcache.profiles import ProfileUse
from dbcache.stepcache.recording import Recording
from dbcache.stepcache.stream import ComputedStep

_ADDS_NOISE = (
    "this sampler adds noise at each step, and then fewer steps do better than skipped ones. Lower the steps, or "
    "choose a sampler that adds no noise"
)


class StepCache:
    def __init__(
        self,
        config: DBCacheConfig,
        loop: Loop,
        experts: Iterable[Expert],
        ranks: SyncGroup,
        recording: Recording | None,
        record: Record,
        note: Callable[[Note], None],
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._record = record
        self._note = note
        self._profile = ProfileUse(config, ranks, recording, note)
        self._planner = Planner(config, loop, self._profile, note)
        self._outputs = Outputs(loop, ranks, recording, note)
        self._controlnet = ControlNet()
        self._unseen = {expert.name for expert in experts}
        self._has_read_first_step = False
        self._computed: ComputedStep | None = None  # None in a skipped step
        self._computes_stage = False
        self._stage = 0

    @property
    def nbytes(self) -> int:
        return self._outputs.nbytes

    def not_conditioning(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        """The inputs that are meant to change at each step: each stream's latent, and a ControlNet's signal."""
        return [*self._outputs.latents_in(arguments), *self._controlnet.tensors]

    def open_step(self, call: Call, loop: Loop) -> None:
        """Decide whether the step computes, at its first call."""
        self._planner.open_step()
        self._controlnet.open_step()
        self._outputs.set_loop(loop)
        # A change may show only after a call of its step was skipped. Then the next step computes in its place.
        last_was_skipped = self._computed is None
        changed = call.is_new or (call.after_change and last_was_skipped)
        if not self._planner.computed:  # the first step, which always computes
            self._profile.measure_inputs(call.arguments)
        elif self._has_read_first_step:
            changed = self._learn_from_last_step(call, loop, changed=changed)
        else:
            self._check_profile(loop)
            changed = self._learn_from_last_step(call, loop, changed=changed)
            self._act_on_first_step(call.step, loop)
        if (problem := self._outputs.problem) is not None:
            self._note(Note("plain_reuse", f"skipped steps are plain reuse, with no forecast, since {problem}"))

        self._stage = 0
        self._computed = None
        if changed or call.step in self._planner.plan:
            next_computed = self._planner.begin_computing(call.step)
            jumps = changed or call.step in loop.jumps
            self._computed = ComputedStep(next_computed, jumps, mix=self._profile.mix(call.step))
        self._computes_stage = self._computed is not None

    def skips(self, call: Call) -> bool:
        return not self._computes(call) and not call.is_new and call.key in self._outputs.stored

    def on_model_call(self, call: Call, run: Method) -> Any:
        expert = call.expert
        if self.skips(call):
            self._planner.charge(expert.size, call.stage, None)
            self._record(call, expert.name, Verdict(True, Reason.PLAN), 0, expert.size)
            return self._forecast(call)

        stored = self._outputs.stored.get(call.key)
        reason = self._why_computed(call, is_new_shape=stored is not None and stored.signature != call.signature)
        self._unseen.discard(expert.name)
        self._controlnet.before_model_computes(call.arguments)
        output = self._outputs.learn(call, run(), self._computed)
        self._planner.charge(expert.size, call.stage, reason)
        self._record(call, expert.name, Verdict(False, reason), expert.size, expert.size)
        return output

    def on_controlnet_call(self, call: Call, run: Method) -> Any:
        if not self._computes(call) and not call.is_new and self._controlnet.can_skip(call.key):
            return self._controlnet.skip(call.key, run)
        return self._controlnet.compute(call.key, run)

    def on_bypass(self, call: Call, reason: Reason) -> None:
        """A call that the request runs by itself, for this `reason`."""
        self._controlnet.before_model_computes(call.arguments)
        self._outputs.stored.pop(call.key, None)
        self._planner.charge(call.expert.size, call.stage, reason)

    def hand_over(self, old: Expert, new: Expert) -> None:
        self._outputs.hand_over(old.name, new.name)

    def require(self, step: int, *, turns: bool = False) -> None:
        """Have a step that has not opened yet compute, within the budget. Unlike at a jump, the forecast goes on.

        If the latent `turns` there, as when guidance sets in, the computed steps lie closer for a while.
        """
        self._planner.require(step, turns=turns)

    def paybacks(self) -> list[Tensor | None]:
        """What each stream's outputs carry in this step, for a host that shows them or hands them on."""
        return self._outputs.paybacks()

    def check_budget(self) -> None:
        """For a host that cannot tell which call of the last step is the last."""
        self._planner.conclude(further_calls=1)

    def close(self, *, completed: bool) -> None:
        self._outputs.close(completed=completed)
        self._controlnet = ControlNet()
        if completed:
            self._planner.conclude()

    def _forecast(self, call: Call) -> Any:
        """A skipped call's output: the branch's last computed one, with a forecast in the place of each stream."""
        stored = self._outputs.stored[call.key]
        kept = tensors_of(stored.template)
        tensors = list(kept)
        for stream, layout in self._outputs.enter_call(call, stored.layouts):
            given = layout.input_of(call)
            forecast = stream.forecaster.forecast(given, stream.trust)
            stream.watch_skipped(given, forecast.v)
            layout.write(tensors, forecast.output)
        # The loop may write to what it gets.
        tensors = [new.clone() if new is old else new for new, old in zip(tensors, kept, strict=True)]
        return fill(stored.template, tensors)

    def _learn_from_last_step(self, call: Call, loop: Loop, *, changed: bool) -> bool:
        """Update the plan and the trust, on all ranks alike. Returns whether the inputs have `changed` on any rank."""
        is_new_plan = self._replan(call.step, loop)
        agreed = self._outputs.open_step(call, self._planner.plan, is_new_plan=is_new_plan, changed=changed)
        self._planner.adopt(agreed.plan)
        return agreed.changed

    def _check_profile(self, loop: Loop) -> None:
        """Only the first step tells the latent's size and the guidance, which a profile must fit."""
        outputs = self._outputs
        if not self._profile.begin(loop, outputs.size, outputs.ranks.shards, self._planner.planned_count):
            self._planner.without_profile()
        if loop.path.adds_noise:
            self._heed_added_noise()

    def _act_on_first_step(self, step: int, loop: Loop) -> None:
        self._has_read_first_step = True
        if self._outputs.problem is not None:
            self._profile.set_aside("the loop cannot be followed")
            self._planner.without_profile()
        if self._outputs.path.adds_noise:
            self._heed_added_noise()
        if self._ranks.same_input:  # other ranks hear of a new plan at the next step
            self._replan(step, loop)
        self._outputs.after_first_step(self._planner.next_computed(step - 1), self._profile.mix(0))

    def _heed_added_noise(self) -> None:
        """A skipped model cannot react to fresh noise, so fewer steps give the better picture."""
        config = self._config
        if config.rule is None:
            self._planner.compute_all()
            self._note(Note("adds_noise", f"nothing is skipped by default, since {_ADDS_NOISE}"))
        elif config.rule in BUDGETS and (self._planner.planned_count or 0) < self._outputs.path.steps:
            self._note(Note("adds_noise", f"the picture may suffer, since {_ADDS_NOISE}"))

    def _replan(self, step: int, loop: Loop) -> bool:
        reserve = len(self._unseen) if loop.expects_switch else 0  # each expert's first step computes
        reuses = self._outputs.problem is not None
        return self._planner.replan(step, loop, self._outputs.size, reserve=reserve, reuses=reuses)

    def _computes(self, call: Call) -> bool:
        if call.stage != self._stage:
            self._stage = call.stage
            self._computes_stage = self._computed is not None and self._planner.computes_stage(call.step)
        return self._computes_stage

    def _why_computed(self, call: Call, *, is_new_shape: bool) -> Reason:
        if self._computes_stage and call.step in self._planner.plan:
            return self._planner.reason
        if self._computes_stage and call.expert.name in self._unseen:
            return Reason.FIRST
        if is_new_shape and not self._computes_stage and self._ranks.groups and not self._ranks.same_input:
            raise ValueError(
                f"the model's input changed shape at step {call.step}, which the ranks skip without asking each "
                "other. Use the threshold rule, or a request for each shape"
            )
        if self._computes_stage and self._outputs.path.switch == call.step:
            return Reason.FIRST
        return Reason.NEW_INPUT if is_new_shape else Reason.NEW_BRANCH
