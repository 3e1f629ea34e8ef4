"""The corrector wraps `scheduler.step`: it feeds the real scheduler the forecast, and adds the payback to its result.

It sees what the scheduler is given, after guidance, so the number of branches and their scales don't matter.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dbcache.adapters import solver
from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.experts import Call
from dbcache.adapters.schedulers import Schedule
from dbcache.adapters.solver import LinearSolver
from dbcache.config import DBCacheConfig, Profile
from dbcache.forecast.correction import Correction, estimate_error
from dbcache.forecast.edits import EditWatch
from dbcache.forecast.prior import Prior
from dbcache.hooks import Args, Kwargs, Method
from dbcache.stats import Note

_UNKNOWN = "no known scheduler steps this loop, so skipped steps are plain reuse, with no payback"
_UNFORESEEN = "the loop uses a scheduler in an unforeseen way, so its remaining skipped steps are plain reuse"
_STOCHASTIC = "the scheduler adds noise, so skipped steps are plain reuse, with no payback"
_CLIPPING = "the scheduler clips or thresholds, so skipped steps are extrapolated, with no payback"
_FELL_BACK = "the forecast did not hold at some steps, which fell back on the pipeline's own outputs"
_DISTANT = "the profile is from a schedule far from this one, so the picture may suffer: calibrate on this one"
_OUTDATED = "the profile is of an earlier version, which names the model but no longer steers: calibrate again"


class Corrector:
    def __init__(
        self,
        schedule: Schedule,
        config: DBCacheConfig,
        skipped: Mapping[int, bool],
        ranks: SyncGroup,
        note: Callable[[Note], None],
    ) -> None:
        """`skipped` is filled in by the request: for each step so far, whether any of its model calls was."""
        self.schedule, self._config, self._skipped, self._ranks, self._note = schedule, config, skipped, ranks, note
        self.solver = solver.measure_solver(schedule)
        sigma = solver.typical_sigmas(schedule.steps) if self.solver is None else self.solver.sigma
        self.prior = Prior.of(sigma, switch if (switch := schedule.switch()) not in (0, schedule.steps) else None)
        self.leader: Corrector | None = None
        self.guided, self.batched, self.size = False, True, 0  # known at the first step
        self.estimated_error: list[float] | None = None
        self._step, self._shards, self._nothing_skipped = 0, SyncGroup(), True
        self.edited_at, self._edits = 0, EditWatch()  # the latest step at which the conditioning changed
        self._shape: torch.Size | None = None  # of the first step's sample
        self._correction: Correction | None = None
        self._offset: Tensor | None = None  # the sum of the paybacks
        if self.solver is None:
            note(Note("unknown_scheduler", _UNKNOWN, warns=False))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._correction, self._offset) if each is not None)

    @property
    def _corrects(self) -> bool:
        """Fresh noise defeats a forecast. Under clipping it beats a copied output, but not the block cache's."""
        if self.solver is None or self.solver.stochastic:
            return False
        return self.solver.weight is not None or self._config.skips_steps

    def follower(self, scheduler: Any) -> Self:
        """For another scheduler that steps along with this one, as an audio track's does."""
        schedule = replace(self.schedule, scheduler=scheduler)
        other = type(self)(schedule, self._config, self._skipped, SyncGroup(), self._note)
        other.leader = self
        return other

    def expert_changes(self, step: int) -> None:
        if self.prior.switch is None:
            self.prior = replace(self.prior, switch=step)

    def observe_inputs(self, call: Call, inputs: Mapping[str, Tensor]) -> None:
        if self._edits.sees_edit((call.expert.name, call.branch), inputs):
            self.edited_at = call.step

    def step(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        step, self._step = self._step, self._step + 1
        if self.solver is None:
            return method(*args, **kwargs)
        arguments = solver.step_arguments(self.schedule.scheduler, args, kwargs)
        if step == 0:
            self._begin(arguments)
        if self.solver is None or not self._can_follow(step, arguments["model_output"], arguments["sample"]):
            self._note(Note("unforeseen_loop", _UNFORESEEN, warns=False))
            self.solver = None
            self.close()
            return method(*args, **kwargs)
        result = self._corrected_step(self.solver, step, method, arguments)
        if step + 1 == self.schedule.steps:
            self._conclude(result[0])
        return result

    def close(self) -> None:
        self._correction = self._offset = self._shape = None

    def _begin(self, arguments: dict[str, Any]) -> None:
        if options := solver.step_options(arguments):
            self.solver = solver.measure_solver(self.schedule, options)
        self._shape = arguments["sample"].shape
        self._shards, self.size = self._ranks.shards_of(self._batch(arguments["sample"]))
        later = self._config.profile.later if self._config.profile else 1
        scale = max(self.schedule.guidance.values(), default=0) if self.guided else None
        own = Prior.of(self.prior.sigma, self.prior.switch, self.size, scale, later)
        self.prior = own if self.leader is None else replace(own, constants=self.leader.prior.constants)
        if self._config.profile is not None and self.leader is None:
            self._check_profile(self._config.profile)
        if self.solver is not None and self.solver.weight is None:
            code, text = ("stochastic", _STOCHASTIC) if self.solver.stochastic else ("clipping", _CLIPPING)
            self._note(Note(f"{code}_scheduler", text, warns=False))

    def _check_profile(self, profile: Profile) -> None:
        if profile.is_far_from(self.prior.sigma.tolist()):
            self._note(Note("profile_schedule", _DISTANT))
        if profile.version < 3:
            self._note(Note("profile_outdated", _OUTDATED, warns=False))
        elif differences := profile.differences(self.size, self.guided, self.schedule.guidance):
            text = f"the profile was made with {' and '.join(differences)}, so it may not fit: calibrate as you serve"
            self._note(Note("profile_conditions", text))

    def _can_follow(self, step: int, output: Tensor, sample: Tensor) -> bool:
        in_step = step in self._skipped and len(self._skipped) == step + 1
        has_gradients = torch.is_grad_enabled() and (output.requires_grad or sample.requires_grad)
        return in_step and not has_gradients and output.shape == sample.shape == self._shape

    def _corrected_step(self, linear: LinearSolver, step: int, method: Method, arguments: dict[str, Any]) -> Any:
        """The scheduler runs on the sample less all paybacks, since a multistep solver would undo them."""
        sample, output = arguments["sample"], arguments["model_output"]
        of_sample, of_output = float(linear.from_sample[step]), float(linear.from_output[step])
        rows = self._rows(output)
        fed = given = (rows * of_output).add_(self._rows(sample), alpha=of_sample)
        shift = None
        if self._correction is None:
            self._correction = Correction(given, rows, self._square, self._config.skips_steps, is_v=of_sample == 0)
        elif self._skipped[step]:
            fed = self._correction.skip(self.prior, step, given, rows, linear.weight)
        else:
            if (self.leader or self).edited_at > self._correction.computed[-1]:
                self._correction.expect_jump()
            shift = self._correction.compute(self.prior, step, given, rows, linear.weight, of_output)
            fed = self._correction.v
        self._nothing_skipped &= not self._skipped[step]
        if self._nothing_skipped or not self._corrects:
            return method(**arguments)

        change = fed - given
        if self._offset is not None and linear.scale is not None:
            change.add_(self._offset, alpha=of_sample * linear.scale[step])
            sample = _plus(sample, self._offset, -linear.scale[step])
        result = method(**arguments | {"sample": sample, "model_output": _plus(output, change, 1 / of_output)})
        if shift is not None:
            self._offset = shift if self._offset is None else self._offset.add_(shift)
        if self._offset is None or linear.scale is None:
            return result
        return solver.with_sample(result, _plus(result[0], self._offset, linear.scale[step + 1]))

    def _batch(self, tensor: Tensor) -> Tensor:
        return tensor if (self.leader or self).batched else tensor[None]

    def _rows(self, tensor: Tensor) -> Tensor:
        batch = self._batch(tensor)
        return batch.reshape(len(batch), -1).to(torch.promote_types(tensor.dtype, torch.float32))

    def _square(self, rows: Tensor) -> Tensor:
        return self._shards.all_reduce(rows.square().sum(1, keepdim=True))

    def _conclude(self, result: Tensor) -> None:
        """After the last step: the request's one wait for the device."""
        correction, profile = self._correction, self._config.profile
        if self.leader is not None:
            self.close()
        elif correction is not None and correction.misses and not result.is_meta:
            size = self._square(self._rows(result)).sqrt() + 1e-30
            columns = torch.cat([correction.fell_back, *(miss / size for miss in correction.misses.values())], 1)
            fell_back, *misses = np.array(columns.T.tolist())
            error = estimate_error(self.prior, dict(zip(correction.misses, misses, strict=True)))
            self.estimated_error = (profile.error_scale * error**profile.error_power if profile else error).tolist()
            if fell_back.any() and self._corrects and not self._nothing_skipped:
                self._note(Note("forecast_fell_back", _FELL_BACK, warns=False))


def _plus(tensor: Tensor, rows: Tensor, factor: float) -> Tensor:
    """`tensor + factor * rows`, in the tensor's shape and dtype, rounded once."""
    return tensor.add(rows.view(tensor.shape), alpha=factor).to(tensor.dtype)
