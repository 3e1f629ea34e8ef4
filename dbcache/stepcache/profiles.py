"""A profile at work in one request: whether it fits, and the clock, the plan and the shifts that it has measured."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from dbcache.adapters.distributed import SyncGroup
from dbcache.adapters.tensors import latent_name, latent_of, leaves_of
from dbcache.config import DBCacheConfig, Profile
from dbcache.config.conditions import Conditions
from dbcache.config.findings import StepFloor, Tuning
from dbcache.config.profile import OLDEST_IN_USE
from dbcache.forecast.plan import steps_within
from dbcache.forecast.prior import Clock
from dbcache.stats import Note
from dbcache.stepcache.layout import MOST_SAMPLES
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.recording import Recording

OUTSIDE_FLOOR = "outside_floor"
_OUTDATED = "the profile is of an earlier version, which names the model but is no longer used: calibrate again"
_REFERENCES = re.compile(r"(^|[._])ref(erence)?s?([._]|$)|latents")  # among a model's arguments


def outside_floor(why: str) -> Note:
    advice = "Calibrate on such requests too, or waive the floor: give a speedup, and in ComfyUI turn off keep_floor"
    return Note(OUTSIDE_FLOOR, f"this request runs uncached to keep the floor, since {why}. {advice}")


class ProfileUse:
    """It also tells a calibration's recording what a profile would have to fit."""

    def __init__(
        self, config: DBCacheConfig, ranks: SyncGroup, recording: Recording | None, note: Callable[[Note], None]
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._recording = recording
        self._note = note
        self.clock: Clock | None = None
        self._tuning: Tuning | None = None
        self._input_values = 0.0  # of one sample, on this rank
        self._has_planned = False

    def measure_inputs(self, arguments: Mapping[str, Any]) -> None:
        """At the request's first call. Some models take their reference images only there."""
        if self._config.profile is not None or self._recording is not None:
            self._input_values = _input_values(arguments)

    def begin(self, loop: Loop, size: int, shards: float, count: int | None) -> bool:
        """After the first step, for a budget of `count` steps or a pinned plan. False if the profile does not fit."""
        profile = self._config.profile
        if profile is None and self._recording is None:
            return True
        request = _conditions_of(loop, size, self._ranks.of_first(self._input_values * shards / size))
        if self._recording is not None:
            self._recording.conditions = request
            self._recording.path = loop.path
        if profile is None:
            return True
        if profile.version < OLDEST_IN_USE:
            self._note(Note("profile_outdated", _OUTDATED))
            return True
        if differences := self._differences(profile, request):
            self.set_aside(f"the profile was made for {' and '.join(differences)}")
            return False
        self.clock = self._find_clock(profile, count)
        self._tuning = self._find_tuning(profile, request, count)
        if self._tuning and "0" in self._tuning.plan[: self._config.forced_steps]:
            self.set_aside(f"the profile was made without warmup={self._config.forced_steps}")
            return False
        return True

    def set_aside(self, why: str) -> None:
        if self._config.rule == "floor":
            self._note(outside_floor(why))
        elif self._config.profile is not None:
            self._note(Note("profile_conditions", f"the default plan is used, since {why}: calibrate as you serve"))
        self.clock = None
        self._tuning = None

    def plan(self, start: int, count: int, required: Collection[int]) -> list[int]:
        """The measured plan, if there is one. It holds only while the request goes as it was first planned."""
        if self._tuning is None:
            return []
        tuned = self._tuning.steps
        fits = len(tuned) == count + 1 and set(required) <= set(tuned)
        if self._has_planned or (tuned and not fits):
            text = f"from step {start} the profile is not used, since other steps had to compute than it planned for"
            self._note(Note("profile_left", text, warns=False))
            self._tuning = None
            return []
        return tuned[1:]

    def record(self, plan: Sequence[int], required: Collection[int]) -> None:
        """After each new plan."""
        if self._recording is not None and self._has_planned:
            self._recording.keeps_to_plan = False
        elif self._recording is not None:
            self._recording.plan = [0, *plan]
            self._recording.required = list(required)
        self._has_planned = True

    def mix(self, step: int) -> Sequence[float]:
        """The weights of the measured shift at a computed step, if there is one."""
        tuning = self._tuning
        if tuning is None or not tuning.mixes or tuning.plan[step] == "0":
            return ()
        return tuning.mixes[tuning.plan.count("1", 0, step)]

    def _differences(self, profile: Profile, request: Conditions) -> list[str]:
        if isinstance(floor := self._config.floor, StepFloor):
            return floor.range.differences(request)
        if profile.range is not None:
            return profile.range.differences(request, any_steps=True)
        return profile.differences(request)

    def _find_clock(self, profile: Profile, count: int | None) -> Clock | None:
        fitted = profile.clock
        if fitted is None or count is None:
            return None
        if fitted.most_computed_steps is None or count <= fitted.most_computed_steps:
            return Clock(fitted.onset, fitted.growth, fitted.detail, fitted.tail)
        text = f"the profile's clock is not used, since it gained only with up to {fitted.most_computed_steps} computed"
        self._note(Note("profile_speedup", f"{text} steps", warns=self._config.rule != "floor"))
        return None

    def _find_tuning(self, profile: Profile, request: Conditions, count: int | None) -> Tuning | None:
        steps = len(request.levels)
        planned = [each for each in profile.tunings if each.plan]
        differences = profile.differences(request)
        for tuning in [] if differences else planned:
            if tuning.plan == self._config.plan or steps_within(steps, tuning.speedup) == count:
                return tuning
        was_measured = not differences and count in [steps_within(steps, each.speedup) for each in profile.tunings]
        if planned and not was_measured and count is not None and count < steps and self._config.rule != "floor":
            speedups = " and ".join(f"{each.speedup:g}" for each in planned)
            made_for = " and ".join(differences) or f"speedup {speedups}"
            text = f"the profile's plans and shifts are not used, since they were made for {made_for}"
            self._note(Note("profile_speedup", text, warns=profile.clock is None))
        return None


def _conditions_of(loop: Loop, size: int, input_size: float) -> Conditions:
    path = loop.path
    return Conditions(
        scheduler=loop.name,
        levels=path.sigma[:-1].round(6).tolist(),
        switch=path.switch,
        size=size,
        guided=loop.guided,
        guidance=tuple(loop.guidance.items()),
        solver=loop.solver or ("clips" if path.clips else "adds noise" if path.adds_noise else "linear"),
        weights=path.weight.round(6).tolist(),
        input_size=round(input_size, 3),
    )


def _input_values(arguments: Mapping[str, Any]) -> float:
    """In one sample's latent argument, with any tokens or channels that are joined to it, and in its references."""
    name = latent_name(arguments)
    values = sum(
        leaf.numel()
        for key, argument in arguments.items()
        for path, leaf in leaves_of(key, argument)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and (key == name or _REFERENCES.search(path))
    )
    given = arguments.get(name or "")
    if isinstance(given, list):
        return values / max(len(given), 1)
    latent = latent_of({"x": given[0]} if isinstance(given, tuple) and given else arguments)
    has_batch_axis = latent is not None and (latent.ndim > 2 or len(latent) <= MOST_SAMPLES)
    return values / len(latent) if latent is not None and has_batch_axis else values
