"""The corrector wraps `scheduler.step`: it feeds the real scheduler the forecast, and adds the payback to its result.

It sees what the scheduler is given, after guidance, so the number of branches and their scales don't matter.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from dbcache.adapters import solver
from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.solver import LinearSolver
from dbcache.forecast import constants
from dbcache.forecast.forecaster import Forecaster, dot
from dbcache.forecast.path import Path
from dbcache.forecast.prior import Prior
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Note
from dbcache.stepcache.guard import Guard
from dbcache.stepcache.steering import Steering

_UNKNOWN = (
    "no known scheduler steps this loop, so skipped steps are plain reuse, with no payback. If you know its sigmas, "
    "use dbcache.cached_denoiser"
)
_UNFORESEEN = "the loop uses a scheduler in an unforeseen way, so its remaining skipped steps are plain reuse"
_OWN_STEPS = "the loop takes its own steps, so skipped ones are paid back but not forecast, and no profile is used"
_NONLINEAR = "the scheduler adds noise or clips, so the threshold rule's errors are not paid back"
_FELL_BACK = "the pipeline changed its outputs or latents at some skipped steps, which took its own outputs"


class Corrector:
    def __init__(
        self,
        schedule: Schedule,
        steering: Steering,
        skipped: Mapping[int, bool],
        ranks: SyncGroup,
        note: Callable[[Note], None],
    ) -> None:
        """`skipped` is filled in by the request: for each step so far, whether any of its model calls was."""
        self.schedule, self.steering, self._skipped, self._ranks, self._note = schedule, steering, skipped, ranks, note
        self._config = steering.config
        self.solver = solver.measure_solver(schedule)
        path = Path.shifted(schedule.steps) if self.solver is None else self.solver.path
        self.path = replace(path, switch=switch if (switch := schedule.switch()) not in (0, schedule.steps) else None)
        self.leader: Corrector | None = None
        self._is_stepped = False  # whether the loop has stepped this scheduler, or a follower
        self.guided, self.batched, self.size = False, True, 0  # known at the first step
        self._step, self._shards, self._untouched = 0, SyncGroup(), True
        self._jumps: set[int] = set()  # the steps at which the branches or the conditioning changed
        self._shape: torch.Size | None = None  # of the first step's sample
        self._state: tuple[Forecaster, Guard] | None = None
        self._expected: Tensor | None = None  # the next sample, if nothing but v changes it
        self._offset: Tensor | None = None  # the sum of the paybacks
        if self.solver is None:
            note(Note("unknown_scheduler", _UNKNOWN, warns=self._config.skips_steps))
            steering.set_aside("the scheduler is unknown")

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*(self._state or ()), self._expected, self._offset) if each is not None)

    @property
    def prior(self) -> Prior:
        return Prior(self.path, (self.leader or self).size)

    @property
    def is_passed_by(self) -> bool:
        """From step 1 on: whether the loop takes steps of its own, on the v of a flow model."""
        is_flow = self.solver is not None and self.solver.weight is not None and not self.solver.from_sample.any()
        return is_flow and not self._is_stepped

    def follower(self, scheduler: Any) -> Self:
        """For another scheduler that steps along with this one, as an audio track's does."""
        schedule = replace(self.schedule, find=lambda: scheduler)
        steering = Steering(self._config.model_copy(update={"profile": None}), schedule.steps, self._note)
        other = type(self)(schedule, steering, self._skipped, SyncGroup(), self._note)
        other.leader = self
        return other

    def expert_changes(self, step: int) -> None:
        if self.path.switch is None:
            self.path = replace(self.path, switch=step)
            if self._state is not None:
                self._state[0].prior = self.prior

    def jump(self, step: int) -> None:
        self._jumps.add(step)

    def step(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        step, self._step = self._step, self._step + 1
        (self.leader or self)._is_stepped = True
        if self.solver is None:
            return method(*args, **kwargs)
        arguments = solver.step_arguments(self.schedule.scheduler, args, kwargs)
        if step == 0:
            self._begin(arguments)
        if self.solver is None or not self._can_follow(step, arguments["model_output"], arguments["sample"]):
            self._note(Note("unforeseen_loop", _UNFORESEEN, warns=False))
            self.solver = None
            self.steering.set_aside("the loop cannot be followed")
            self.close()
            return method(*args, **kwargs)
        result = self._corrected_step(self.solver, step, method, arguments)
        if step + 1 == self.schedule.steps:
            self._conclude(result[0])
        return result

    def check_it_stepped(self) -> None:
        if self.is_passed_by and self._config.skips_steps:
            self._note(Note("own_steps", _OWN_STEPS, warns=self._config.profile is not None))
        elif not self._is_stepped:
            self._note(Note("unknown_scheduler", _UNKNOWN, warns=self._config.skips_steps))

    def close(self) -> None:
        self._state = self._expected = self._offset = self._shape = None

    def _begin(self, arguments: dict[str, Any]) -> None:
        if options := solver.step_options(arguments):
            self.solver = solver.measure_solver(self.schedule, options)
        if self.solver is not None:
            self.path = replace(self.solver.path, switch=self.path.switch)
        self._shape = arguments["sample"].shape
        self._shards, self.size = self._ranks.shards_of(self._batch(arguments["sample"]))
        if self.solver is not None and self.leader is None:
            name = type(self.schedule.scheduler).__name__
            self.steering.begin(self.prior, name, self.guided, self.schedule.guidance, self._shards, named=False)
        if self.solver is not None and self.solver.weight is None and not self._config.skips_steps:
            self._note(
                Note("stochastic_scheduler" if self.solver.stochastic else "clipping_scheduler", _NONLINEAR, False)
            )

    def _can_follow(self, step: int, output: Tensor, sample: Tensor) -> bool:
        in_step = step in self._skipped and len(self._skipped) == step + 1
        has_gradients = torch.is_grad_enabled() and (output.requires_grad or sample.requires_grad)
        return in_step and not has_gradients and output.shape == sample.shape == self._shape

    def _corrected_step(self, linear: LinearSolver, step: int, method: Method, arguments: dict[str, Any]) -> Any:
        sample, output = self._rows(arguments["sample"]), self._rows(arguments["model_output"])
        given = (output * linear.from_output[step]).add_(sample, alpha=linear.from_sample[step])
        fed, shift = self._forecast(linear, step, sample, output, given)
        if self.steering.measures and self._state is not None and not self._skipped[step]:
            shift = self.steering.mend(step, sample * linear.to_x[step], self._state[0], shift)
        self._untouched &= not self._skipped[step] and shift is None
        self.steering.see(sample, linear.to_x[step])
        if self._untouched or (linear.weight is None and not self._config.skips_steps):
            result = method(**arguments)
        else:
            result = self._feed(linear, step, method, arguments, fed - given, shift)
        self._expected = self._rows(result[0]).clone()
        if linear.stochastic and step + 1 < self.schedule.steps:
            x = (sample * linear.to_x[step]).add_(fed, alpha=self.path.weight[step])
            self._expected = (x if shift is None else x + shift) / linear.to_x[step + 1]
        return result

    def _forecast(
        self, linear: LinearSolver, step: int, sample: Tensor, output: Tensor, given: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The v to step with in place of the `given` one, and the payback."""
        if self._state is None or self._expected is None:
            self._state = Forecaster(self.prior, given, self._dot), Guard(output, self._dot, self._config.skips_steps)
            return given, None
        forecaster, guard = self._state
        # What v gains from a change of x that the model's x0 ignores.
        outside = (sample - self._expected).mul_(linear.to_x[step] / max(self.path.sigma[step], 1e-3))
        if linear.stochastic:
            forecaster.v = forecaster.v.add(outside, alpha=1 - constants.CONSTANTS.follows_noise)
        else:
            guard.edit(outside)
        if step in (self.leader or self)._jumps:
            forecaster.jump(step, given)
            guard.jump(output)
        if not self._skipped[step]:
            shift = forecaster.update(step, given, guard.computed(output, given - forecaster.v))
            return forecaster.v, shift
        fed = given.lerp(forecaster.predict(step), guard.skipped(output))
        forecaster.record(step, fed)
        return fed, None

    def _feed(
        self, linear: LinearSolver, step: int, method: Method, arguments: Kwargs, change: Tensor, shift: Tensor | None
    ) -> Any:
        """Step with a `change` to v. A multistep solver would undo a shift, so it sees the sample less all of them."""
        sample, unseen = arguments["sample"], None
        if linear.scale is not None and self._offset is not None:
            unseen = self._offset * -linear.scale[step]
        elif linear.scale is None and shift is not None:  # clipping and fresh noise must meet the true sample
            unseen = shift / linear.to_x[step]
        if unseen is not None:
            sample, change = _plus(sample, unseen, 1), change.sub_(unseen, alpha=linear.from_sample[step])
        output = _plus(arguments["model_output"], change, 1 / linear.from_output[step])
        result = method(**arguments | {"sample": sample, "model_output": output})
        if linear.scale is not None and shift is not None:
            self._offset = shift if self._offset is None else self._offset.add_(shift)
        if linear.scale is None or self._offset is None:
            return result
        return solver.with_sample(result, _plus(result[0], self._offset, linear.scale[step + 1]))

    def _batch(self, tensor: Tensor) -> Tensor:
        return tensor if (self.leader or self).batched else tensor[None]

    def _rows(self, tensor: Tensor) -> Tensor:
        batch = self._batch(tensor)
        return batch.reshape(len(batch), -1).to(torch.promote_types(tensor.dtype, torch.float32))

    def _dot(self, one: Tensor, other: Tensor) -> Tensor:
        return self._shards.all_reduce(dot(one, other))

    def _conclude(self, result: Tensor) -> None:
        """After the last step. Only here does the corrector wait for the device."""
        if self.leader is not None:
            self.close()
        elif self._state is not None and not result.is_meta:
            self.steering.conclude(self._state[0], self._rows(result), self.prior)
            if not self._untouched and self._state[1].fell_back.any():
                self._note(Note("forecast_fell_back", _FELL_BACK, warns=False))


def _plus(tensor: Tensor, rows: Tensor, factor: float) -> Tensor:
    """`tensor + factor * rows`, in the tensor's shape and dtype, rounded once."""
    return tensor.add(rows.view(tensor.shape), alpha=factor).to(tensor.dtype)
