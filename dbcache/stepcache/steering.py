"""What steers one request, in any host: its speedup, and what a profile has measured for requests like it."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.findings import Tuning
from dbcache.config.profile import MAX_STEPS, VERSION, Conditions
from dbcache.config.rules import MILD
from dbcache.forecast.estimate import estimate_error
from dbcache.forecast.forecaster import Forecaster, mix
from dbcache.forecast.plan import best_plan
from dbcache.forecast.prior import Prior
from dbcache.stats import Note
from dbcache.stepcache.tape import Tape

FEWEST_STEPS = 3  # with fewer, the picture is poor even from a distilled model
_OUTDATED = "the profile is of an earlier version, which names the model but no longer steers: calibrate again"


def computed_steps(steps: int, speedup: float) -> int:
    return int(steps / speedup + 1e-9)


class Steering:
    def __init__(self, config: DBCacheConfig, steps: int, note: Callable[[Note], None], tape: Tape | None = None):
        if steps > MAX_STEPS:
            raise ValueError(
                f"the request has {steps:,} steps, but speedup, plan and payback take at most {MAX_STEPS:,}. "
                "Run fewer steps, or use the threshold rule: threshold=0.24"
            )
        self.config, self._steps, self._note, self._tape = config, steps, note, tape
        self.speedup = config.speedup and self._limited(config.speedup, config.min_steps)
        self.estimated_error: list[float] | None = None
        self._tuning: Tuning | None = None
        self._planned = self._on_first_plan = False
        if self.speedup and steps / self.speedup + 1e-9 < min(FEWEST_STEPS, steps):
            text = f"{steps} steps cannot bear speedup={self.speedup:g}: expect a poor picture"
            note(Note("too_few_steps", f"{text} from fewer than {FEWEST_STEPS} computed steps"))

    @property
    def measures(self) -> bool:
        """Whether `mend` has anything to do."""
        return self._on_first_plan and (self._tape is not None or bool(self._tuning and self._tuning.mixes))

    def begin(
        self,
        prior: Prior,
        scheduler: str,
        guided: bool,
        guidance: Mapping[str, float],
        shards: SyncGroup,
        *,
        named: bool,
    ) -> None:
        """After the first step, all is known that a profile must fit. A solver is either measured, or only `named`."""
        kind = "clips" if prior.path.clips else "adds noise" if prior.path.adds_noise else "linear"
        self._on_first_plan = True
        if self.config.profile is None and self._tape is None:
            return
        conditions = Conditions(
            scheduler=scheduler,
            levels=prior.path.sigma[:-1].round(6).tolist(),
            switch=prior.path.switch,
            size=prior.size,
            guided=guided,
            guidance=tuple(guidance.items()),
            solver=scheduler if named else kind,
            weights=prior.path.weight.round(6).tolist(),
        )
        self._tape = None if self._tape is None or self._tape.is_claimed else self._tape
        if self._tape is not None:
            self._tape.claim(conditions, prior, shards)
        if (profile := self.config.profile) is not None and profile.version < VERSION:
            self._note(Note("profile_outdated", _OUTDATED))
        elif profile is not None and (differences := profile.differences(conditions)):
            self.set_aside(f"it was made with {' and '.join(differences)}")
        elif profile is not None:
            self._tuning = self._find_tuning(profile)
        if self._tuning and "0" in self._tuning.plan[: self.config.forced_steps]:
            self.set_aside(f"it was made without warmup={self.config.forced_steps}")

    def set_aside(self, why: str) -> None:
        """Go on as without the profile. Whoever gave nothing else gets the mild default, or a lower speedup."""
        if self.config.profile is not None:
            self._note(Note("profile_conditions", f"the profile is not used, since {why}: calibrate as you serve"))
        if self.config.rule == "floor" and self.speedup:
            self.speedup = self._limited(min(self.speedup, MILD["speedup"]), int(MILD["min_steps"]))
        self._tuning, self._on_first_plan = None, False

    def plan(self, prior: Prior, last: int, start: int, count: int, required: Collection[int]) -> list[int]:
        """As `best_plan`. What was measured holds only while the request goes as it was first planned."""
        first, self._planned, tuned = not self._planned, True, self._tuning.steps if self._tuning else []
        self._on_first_plan &= first
        fits = len(tuned) == count + 1 and set(required) <= set(tuned)
        if self._tuning and not (first and (fits or not tuned)):
            text = f"from step {start} the profile is not used, since other steps had to compute than it planned for"
            self._note(Note("profile_left", text, warns=False))
            self._tuning, tuned = None, []
        plan = tuned[1:] or best_plan(prior, last, start, count, required)
        if first and self._tape is not None:
            self._tape.plan, self._tape.required = [0, *plan], list(required)
        return plan

    def mend(self, step: int, x: Tensor, forecaster: Forecaster, payback: Tensor | None) -> Tensor | None:
        """The shift of x after a computed step: the payback, and what was measured to be missing."""
        terms, tuning = forecaster.terms(x, payback), self._tuning
        if self._tape is not None:
            self._tape.add_terms(terms)
        if tuning is None or not tuning.mixes or tuning.plan[step] == "0":
            return payback
        weights = tuning.mixes[tuning.plan.count("1", 0, step)]
        return mix(terms, weights).add_(terms[-1]) if any(weights) else payback

    def see(self, sample: Tensor, to_x: float = 1) -> None:
        """Before each step, and after the last."""
        if self._tape is not None:
            self._tape.x.append(self._tape.sketch(sample * to_x))

    def conclude(self, forecaster: Forecaster, result: Tensor, prior: Prior) -> None:
        self.see(result)
        scale = self._tuning and self._tuning.error_scale
        if forecaster.misses and (scale or self._tape):
            size = forecaster.dot(result, result).sqrt() + 1e-30
            relative = np.array((torch.cat(list(forecaster.misses.values()), 1) / size).T.tolist())
            error = estimate_error(prior, dict(zip(forecaster.misses, relative, strict=True)))
            self.estimated_error = (scale * error).tolist() if scale else None
            if self._tape is not None:
                self._tape.estimate = error

    def _limited(self, speedup: float, min_steps: int) -> float:
        if speedup > 1 and self._steps <= min_steps:
            text = f"nothing is skipped in a run of at most min_steps={min_steps} steps, as a distilled model's"
            self._note(Note("few_steps", f"{text}. To skip some of them, give a speedup, such as speedup=1.33"))
        return max(min(speedup, self._steps / max(min_steps, 1e-9)), 1)

    def _find_tuning(self, profile: Profile) -> Tuning | None:
        if self.speedup is None:
            return next((each for each in profile.tunings if each.plan == self.config.plan), None)
        count = computed_steps(self._steps, self.speedup)
        found = next((each for each in profile.tunings if computed_steps(self._steps, each.speedup) == count), None)
        if found is None and count < self._steps:
            known = " and ".join(f"{each.speedup:g}" for each in profile.tunings) or "none"
            self._note(Note("profile_speedup", f"the profile has speedup {known}, so this one runs as without it"))
        return found
