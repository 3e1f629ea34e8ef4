"""What is known in advance of a request: which steps are worth computing, and the weights to steer by."""

import functools
from dataclasses import dataclass

import numpy as np

from dbcache.forecast.course import Course
from dbcache.forecast.motion import assumed_gram, resample_gram
from dbcache.forecast.sampler import Sampler
from dbcache.profile import Fit, Profile

# A few prompts don't show every way in which a model can move, so a little of the assumed motion is mixed in.
_ASSUMED_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class Pilot:
    course: Course
    first_steps: tuple[int, ...]  # these are computed, whatever the budget
    fits: tuple[Fit, ...]  # plans that calibration ran on this very schedule

    def plan(self, count: int, computed: tuple[int, ...], start: int) -> tuple[int, ...]:
        """`count` steps to compute, of which `computed` are the ones before `start`."""
        for fit in self.fits:
            if len(fit.steps) == count and tuple(step for step in fit.steps if step < start) == computed:
                return fit.steps
        fixed = {*computed, *(step for step in self.first_steps if step >= start)}
        return self.course.plan(count, tuple(sorted(fixed)), start)


@functools.lru_cache(maxsize=64)
def pilot_for(sampler: Sampler, switch: int | None, profile: Profile | None) -> Pilot:
    first_steps = (0,) if switch is None else (0, switch)
    gram = assumed_gram(sampler, switch)
    if profile is None:
        # Large models settle the layout at once, and nothing tells us here that this one doesn't.
        return Pilot(Course(sampler.or_euler(), gram), (*first_steps, 1), ())
    measured = resample_gram(np.array(profile.gram), np.array(profile.levels), profile.switch, sampler, switch)
    course = Course(sampler.or_euler(), measured + _ASSUMED_SHARE * gram)
    same = (profile.switch, len(profile.levels)) == (switch, course.steps) and sampler.path is not None
    same = same and np.allclose([profile.levels, profile.shares], [sampler.level, sampler.shares], atol=1e-4)
    return Pilot(course, first_steps, profile.fits if same else ())
