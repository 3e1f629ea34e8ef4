"""Every denoiser class of diffusers, built small, against its uncached self."""

import inspect

import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from dbcache.adapters.quirks import QUIRKS
from subjects.cases import BLOCKS, CASES
from tests.adapters.zoo.census import DENOISERS
from tests.adapters.zoo.subject import SKIP, Subject, assert_close, assert_equal, by_the_rule, loop, tensors, trace

REFUSED = {name for name, quirk in QUIRKS.items() if quirk.refused}


@pytest.fixture(scope="module", params=CASES)
def subject(request):
    return Subject(request.param)


def test_every_denoiser_of_diffusers_is_cached_or_refused():
    assert set(DENOISERS) - set(CASES) - REFUSED == set()
    assert set(QUIRKS) <= set(CASES) | REFUSED
    assert not REFUSED & set(CASES)
    assert len(CASES) >= 68


@pytest.mark.parametrize("name", sorted(REFUSED & set(DENOISERS)))
def test_a_refusal_names_the_class_and_the_reason(name):
    with torch.device("meta"):
        model = DENOISERS[name]()
    with pytest.raises(ValueError, match=f"{name} cannot be cached by the threshold rule: .+"):
        enable_cache(model, threshold=0.24)
    assert type(model) is DENOISERS[name]


@pytest.mark.parametrize(
    "config", [SKIP.replace(threshold=0), DBCacheConfig(speedup=1)], ids=["threshold 0", "speedup 1"]
)
def test_a_cache_that_skips_nothing_equals_the_uncached_model(subject, config):
    calls = [subject.old, subject.old, subject.new]
    outputs, counts, _ = loop(subject.model, config, calls)
    assert_equal(outputs, [call() for call in calls])
    assert counts == [subject.size] * 3
    assert subject.size >= BLOCKS


def test_a_skip_on_unchanged_input_reproduces_the_output(subject):
    outputs, counts, stats = loop(subject.model, SKIP.replace(threshold=1e-3), [subject.old] * 3)
    assert counts == [subject.size, 1, 1]
    assert [decision.skipped for decision in stats.decisions] == [False, True, True]
    assert_close(outputs, [subject.old()] * 3)


def test_speedup_skips_whole_calls_and_forecasts_a_steady_output_exactly(subject):
    outputs, counts, _ = loop(subject.model, DBCacheConfig(speedup=2), [subject.old] * 12)
    assert set(counts) == {0, subject.size}
    assert sum(counts) <= 12 * subject.size / 2
    assert_close(outputs, [subject.old()] * 12)


@pytest.mark.parametrize(("fn", "bn"), [(1, 0), (2, 1)])
def test_a_skip_on_changed_input_follows_the_rule(subject, fn, bn):
    outputs, counts, _ = loop(subject.model, SKIP.replace(fn=fn, bn=bn), [subject.old, subject.new])
    assert counts == [subject.size, fn + bn]
    text_first = not subject.name.startswith("HiDream")
    assert_close(outputs[1], by_the_rule(subject.model, subject.old, subject.new, fn, bn, text_first))
    # Neither the old output nor the full computation would pass for it.
    assert not torch.allclose(outputs[1][0], outputs[0][0], atol=1e-3)
    assert not torch.allclose(outputs[1][0], tensors(subject.new())[0], rtol=1e-4, atol=2e-5)


def test_the_probe_is_the_stream_that_carries_the_latent(subject):
    (old_into, old_out_of), (new_into, new_out_of) = (trace(subject.model, c) for c in (subject.old, subject.new))
    old, new = next(pair for pair in zip(old_into[0], new_into[0], strict=True) if not torch.equal(*pair))
    then = next(output for output in old_out_of[0] if output.shape == old.shape) - old
    now = next(output for output in new_out_of[0] if output.shape == new.shape) - new
    *_, stats = loop(subject.model, SKIP, [subject.old, subject.new])
    expected = (now - then).abs().mean() / then.abs().mean()
    assert stats.decisions[1].difference == pytest.approx(float(expected), rel=1e-3)


def test_every_model_that_takes_a_kv_cache_says_which_calls_write_it():
    takes_one = {name for name, cls in DENOISERS.items() if "kv_cache" in str(inspect.signature(cls.forward))}
    assert takes_one == {name for name, quirk in QUIRKS.items() if quirk.writes_cache} & set(DENOISERS)
