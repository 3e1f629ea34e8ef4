"""A profile at work in one request: whether it fits, and the plan and the shifts that it has measured."""

from collections.abc import Callable, Collection, Sequence

from dbcache.config import DBCacheConfig, Profile
from dbcache.config.findings import Tuning
from dbcache.config.profile import VERSION, Conditions
from dbcache.forecast.plan import steps_within
from dbcache.forecast.prior import Prior
from dbcache.stats import Note
from dbcache.stepcache.loop import Loop
from dbcache.stepcache.recording import Recording

_OUTDATED = "the profile is of an earlier version, which names the model but no longer steers: calibrate again"


def conditions_of(loop: Loop, size: int) -> Conditions:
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
    )


class ProfileUse:
    """It also tells a calibration's recording what a profile would have to fit."""

    def __init__(self, config: DBCacheConfig, recording: Recording | None, note: Callable[[Note], None]) -> None:
        self._config = config
        self._recording = recording
        self._note = note
        self._tuning: Tuning | None = None
        self._has_planned = False

    def begin(self, loop: Loop, size: int, count: int | None) -> bool:
        """After the first step, for a budget of `count` steps or a pinned plan. False if the profile does not fit."""
        profile = self._config.profile
        if self._recording is not None:
            self._recording.conditions = conditions_of(loop, size)
            self._recording.prior = Prior(loop.path, size)
        if profile is None:
            return True
        if profile.version < VERSION:
            self._note(Note("profile_outdated", _OUTDATED))
            return True
        if differences := profile.differences(conditions_of(loop, size)):
            self.set_aside(f"it was made with {' and '.join(differences)}")
            return False
        self._tuning = self._find_tuning(profile, count)
        if self._tuning and "0" in self._tuning.plan[: self._config.forced_steps]:
            self.set_aside(f"it was made without warmup={self._config.forced_steps}")
            return False
        return True

    def set_aside(self, why: str) -> None:
        if self._config.profile is not None:
            self._note(Note("profile_conditions", f"the profile is not used, since {why}: calibrate as you serve"))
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

    def _find_tuning(self, profile: Profile, count: int | None) -> Tuning | None:
        steps = len(profile.levels)
        if count is None:
            return next((each for each in profile.tunings if each.plan == self._config.plan), None)
        found = next((each for each in profile.tunings if steps_within(steps, each.speedup) == count), None)
        if found is None and count < steps:
            known = " and ".join(f"{each.speedup:g}" for each in profile.tunings) or "none"
            self._note(Note("profile_speedup", f"the profile has speedup {known}, so this one runs as without it"))
        return found
