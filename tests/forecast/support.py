"""Plain reuse, the baseline that the forecast must never fall below."""

from contextlib import contextmanager

import pytest

from dbcache.adapters.tensors import map_tensors
from dbcache.stepcache.cache import StepCache
from dbcache.stepcache.outputs import Outputs


@contextmanager
def uncorrected():
    """Skipped calls return their branch's last output, and computed ones their own."""
    last = {}
    real_learn = Outputs.learn

    def learn(self, call, output, step):
        real_learn(self, call, output, step)
        last[call.key] = map_tensors(output, lambda tensor: tensor.clone())
        return output

    def forecast(self, call):
        return map_tensors(last[call.key], lambda tensor: tensor.clone())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Outputs, "learn", learn)
        patch.setattr(StepCache, "_forecast", forecast)
        yield


def gain(ours, other, reference):
    """In dB, by how much `ours` is closer to the reference."""
    return float(20 * ((other - reference).float().norm() / (ours - reference).float().norm()).log10())


def falls_short(request, gained, by, why):
    """A known loss: a strict xfail from here on, after a floor that must hold."""
    assert gained > -by
    request.applymarker(pytest.mark.xfail(strict=True, reason=why))
