"""What is known in advance of a request: which steps are worth computing, and the course to steer by."""

import functools
from dataclasses import dataclass

import numpy as np

from dbcache.forecast.course import Course
from dbcache.forecast.motion import assumed_gram, blend_grams, resample_gram
from dbcache.forecast.sampler import Sampler
from dbcache.forecast.spread import spread
from dbcache.profile import Profile

_ROOM_FOR_HANDOVER = 8  # with fewer computed steps, none is spared for the first expert's last


@dataclass(frozen=True, eq=False)
class Pilot:
    course: Course
    switch: int | None
    profile: Profile | None

    def plan(self, count: int, computed: tuple[int, ...], start: int) -> tuple[int, ...]:
        """`count` steps to compute, of which `computed` are the ones before `start`."""
        steps = self.course.steps
        wanted = [  # the most needed first
            0,
            self.switch,
            None if self.profile else 1,  # large models settle the layout at once, and this may be one
            steps - 1,  # it mends much of what the others left
            self.switch - 1 if self.switch and count >= _ROOM_FOR_HANDOVER else None,  # payback stops at the switch
        ]
        required = dict.fromkeys(step for step in wanted if step is not None and step >= start)
        fixed = tuple(sorted([*computed, *required][:count]))
        even = spread(steps, count, fixed, start)
        return self.course.improve(even, fixed, start) if self.profile and self.profile.search else even


@functools.lru_cache(maxsize=64)
def pilot_for(sampler: Sampler, switch: int | None, profile: Profile | None) -> Pilot:
    gram = assumed_gram(sampler, switch)
    if profile is not None:
        measured = resample_gram(np.array(profile.gram), np.array(profile.levels), profile.switch, sampler, switch)
        gram = blend_grams(measured, gram, profile.blend)
    return Pilot(Course(sampler.or_euler(), gram), switch, profile)
