"""What is known in advance of a request: which steps are worth computing, and the course to steer by."""

import functools
from dataclasses import dataclass

import numpy as np

from dbcache.adapters.solver import LinearSolver
from dbcache.config.profile import Profile
from dbcache.forecast.course import Course
from dbcache.forecast.motion import Roughness, assumed_gram, blend_grams, resample_gram
from dbcache.forecast.response import Response, assumed_response
from dbcache.forecast.roughness import UNKNOWN_ROUGHNESS, measured_roughness
from dbcache.forecast.spread import spread

_ROOM_FOR_HANDOVER = 8  # with fewer computed steps, none is spared for the first expert's last
_STEERING_BLEND = 10  # times the profile's


@dataclass(frozen=True, eq=False)
class Pilot:
    course: Course  # to steer by
    chart: Course  # to plan on
    switch: int | None
    profile: Profile | None
    search: bool  # or spread the steps evenly

    def plan(self, count: int, computed: tuple[int, ...], start: int) -> tuple[int, ...]:
        """`count` steps to compute, of which `computed` are the ones before `start`."""
        steps = self.course.steps
        wanted = [  # the most needed first
            0,
            self.switch,
            None if self.profile else 1,  # it shows the roughness, and large models settle the layout at once
            steps - 1,  # it mends much of what the others left
            steps - 2 if self.course.ends_on_a_repeat else None,  # Heun's last correction is a large one
            self.switch - 1 if self.switch and count >= _ROOM_FOR_HANDOVER else None,  # payback stops at the switch
        ]
        required = dict.fromkeys(step for step in wanted if step is not None and step >= start)
        fixed = tuple(sorted([*computed, *required][:count]))
        even = spread(steps, count, fixed, start)
        return self.chart.improve(even, fixed, start, caution=0.75 if self.profile else 2.0) if self.search else even


@functools.lru_cache(maxsize=64)
def assumed_course(sampler: LinearSolver, switch: int | None, roughness: Roughness) -> Course:
    response = assumed_response(sampler.level, roughness.lasting)
    return Course(sampler.or_euler(), assumed_gram(sampler, switch, roughness), response)


@functools.lru_cache(maxsize=64)
def assumed_pilot(sampler: LinearSolver, switch: int | None, roughness: float | None) -> Pilot:
    """While the roughness is still to be read, no plan will last, so none is worth a search."""
    course = assumed_course(sampler, switch, Roughness(roughness, roughness) if roughness else UNKNOWN_ROUGHNESS)
    return Pilot(course, course, switch, None, search=roughness is not None)


@functools.lru_cache(maxsize=64)
def profiled_pilot(sampler: LinearSolver, switch: int | None, profile: Profile) -> Pilot:
    levels, gram = np.array(profile.levels), np.array(profile.gram)
    roughness = measured_roughness(gram, levels, profile.switch)
    measured = resample_gram(gram, levels, profile.switch, sampler, switch)
    assumed = assumed_gram(sampler, switch, roughness, overshoot=measured[1, 1] / max(measured[-1, -1], 1e-12) - 1)
    response = halfway = assumed_response(sampler.level, roughness.lasting)
    if (fitted := profile.response) is not None:
        follows, scatters = (np.interp(-sampler.level, -levels, each) for each in (fitted.follows, fitted.scatters))
        halfway = Response((follows + response.follows) / 2, (scatters + response.scatters) / 2, response.growth)
        response = Response(follows, scatters, fitted.growth)
    # A few prompts tell well where the steps belong. The weights would fit their accidents, so they lean on less.
    course = Course(sampler.or_euler(), blend_grams(measured, assumed, _STEERING_BLEND * profile.blend), halfway)
    chart = Course(sampler.or_euler(), blend_grams(measured, assumed, profile.blend), response)
    return Pilot(course, chart, switch, profile, profile.search)
