"""The planner's pure functions."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbcache.adapters.solver import LinearSolver, typical_sampler
from dbcache.forecast.course import Trial
from dbcache.forecast.motion import Roughness, assumed_gram
from dbcache.forecast.pilot import assumed_course, assumed_pilot
from dbcache.forecast.response import Answer, answer_of, fit_answers

ROUGHNESSES = [2.0**power for power in range(-1, 8)]


@st.composite
def samplers(draw):
    """Any shift, from any level of image-to-image, and down to a level near zero or not."""
    steps, shift = draw(st.integers(4, 40)), draw(st.floats(0.5, 12))
    even = np.linspace(draw(st.floats(0.3, 1)), draw(st.sampled_from([0.001, 0.25 / steps])), steps)
    return LinearSolver.flow(shift * even / (1 + (shift - 1) * even))


def mixes_along(plan, course):
    """For each step, the mix that gives the next sample."""
    past, mix = (), ()
    for step in range(course.steps):
        past += ((step, mix),) * (step in plan)
        mix = tuple(course.mixes(past)[step - past[-1][0]])
        yield mix


@settings(max_examples=40, deadline=None, derandomize=True)
@given(samplers(), st.builds(Roughness, st.sampled_from(ROUGHNESSES), st.sampled_from(ROUGHNESSES)), st.data())
def test_any_schedule_gets_a_plan_of_its_count_and_tame_weights(sampler, roughness, data):
    steps = len(sampler.level)
    switch, count = data.draw(st.none() | st.integers(1, steps - 1)), data.draw(st.integers(4, steps))
    assert np.linalg.eigvalsh(assumed_gram(sampler, switch, roughness)).min() > -1e-9
    plan = assumed_pilot(sampler, switch, roughness.first).plan(count, (), 0)
    assert len(set(plan)) == count
    assert {0, 1, switch or 0, steps - 1} <= set(plan) <= set(range(steps))
    assert all(np.abs(mix).max() < 10 for mix in mixes_along(plan, assumed_course(sampler, switch, roughness)))


@pytest.mark.parametrize(("steps", "count"), [(28, 7), (28, 9), (50, 12), (50, 16)])
def test_a_rougher_model_is_given_earlier_steps(steps, count):
    smooth, rough = (assumed_pilot(typical_sampler(steps), None, each).plan(count, (), 0) for each in (0.5, 64))
    assert all(early <= late for early, late in zip(rough, smooth, strict=True))
    assert rough[2] < smooth[2]
    assert rough[2] - rough[1] <= steps / count


@pytest.mark.parametrize("roughness", ROUGHNESSES)
def test_a_prediction_that_stands_still_is_not_shrunk(roughness):
    """A fast start need not be an overshoot that is later taken back."""
    sampler = typical_sampler(28)
    pilot = assumed_pilot(sampler, None, roughness)
    plan, sample, anchor = pilot.plan(7, (), 0), 0.0, 0.0
    for step, (of_anchor, *of_predictions) in enumerate(mixes_along(plan, pilot.course)):
        anchor, signal = sample if step in plan else anchor, [*sampler.signal, 1][step + 1]
        sample = of_anchor * anchor + sum(of_predictions)
        assert sample == pytest.approx(signal, rel=0.03)


def test_a_new_course_pays_back_the_error_that_the_old_one_made():
    sampler, plan = typical_sampler(28), (0, 1, 8, 14)
    smooth, rough = (assumed_course(sampler, None, Roughness(64, lasting)) for lasting in (1, 64))

    def missed(told):
        trial, past, led = Trial(smooth, len(plan)), (), ()
        for step, following in pairwise([*plan, 20]):
            trial.compute(np.array([step]), led)
            past += ((step, led if told else ()),)
            led = tuple((smooth if step == plan[-1] else rough).mixes(past)[following - step - 1])
        return np.linalg.norm(trial.land(np.array([20]), led) - trial.true_sample(np.array([20])))

    assert missed(told=True) < missed(told=False) / 2


def test_an_answer_tells_what_was_followed_from_what_was_kept_and_scattered():
    fresh, old, new = np.eye(3)
    answer = answer_of(0.5, fresh[None], 2 * fresh + old, -0.6 * fresh + 5 * old + 0.8 * new)
    assert answer == pytest.approx((0.5, -0.3, 0.4))


def test_one_stray_run_does_not_move_the_fitted_response():
    level = typical_sampler(20).level
    answers = [Answer(at, 0.5 / (1.05 - at), 0.2 / (1.05 - at)) for at in level[3::4]]
    follows, scatters = fit_answers(level, [*answers, *answers, Answer(level[7], 99, 99)])
    np.testing.assert_allclose([follows, scatters], np.outer([0.5, 0.2], 1 / (1.05 - level)))
