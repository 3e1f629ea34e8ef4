"""The plan for large latents does not buy its PSNR with blur."""

import functools

import pytest

from subjects.sharpness import Replica, SmallFlux

SUBJECTS = {
    "replica": functools.cache(lambda: Replica(28, seed=3)),
    "FLUX": functools.cache(lambda: SmallFlux(28, seed=3)),
}


@pytest.mark.parametrize("calls", [14, 9])
@pytest.mark.parametrize("name", SUBJECTS)
def test_it_keeps_as_much_detail_as_fewer_steps_and_most_of_it_at_2x(name, calls):
    subject = SUBJECTS[name]()
    ours, fewer = subject.cached(calls), subject.fewer_steps(calls)
    assert ours.detail >= max(fewer.detail, 0.9 if calls == 14 else 0) and ours.psnr > fewer.psnr + 2


def test_it_does_not_lose_to_fewer_steps_under_karras_sigmas():
    subject = SmallFlux(20, seed=3, karras=True)
    assert subject.cached(10).psnr > subject.fewer_steps(10).psnr
