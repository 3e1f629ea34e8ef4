"""Plain reuse, the baseline that the corrector must never fall below."""

from contextlib import contextmanager

import pytest

from dbcache.stepcache.corrector import Corrector


@contextmanager
def uncorrected():
    """Skipped steps return each branch's last output, and the scheduler steps on that as it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Corrector, "step", lambda self, method, args, kwargs: method(*args, **kwargs))
        patch.setattr(Corrector, "is_passed_by", False)
        yield


def gain(ours, other, reference):
    """In dB, by how much `ours` is closer to the reference."""
    return float(20 * ((other - reference).float().norm() / (ours - reference).float().norm()).log10())


def falls_short(request, gained, by, why):
    """A known loss: a strict xfail from here on, after a floor that must hold."""
    assert gained > -by
    request.applymarker(pytest.mark.xfail(strict=True, reason=why))
