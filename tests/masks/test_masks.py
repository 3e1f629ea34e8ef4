import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbcache.masks import fit_mask, parse_mask

PRESETS = ["slow", "medium", "fast", "ultra"]
SCALED = [2, 3, 5, 7, *range(10, 28)]
sizes = st.lists(st.integers(1, 9), min_size=1, max_size=6)
quick = settings(max_examples=60, derandomize=True, deadline=None)


def digits(mask, steps):
    return "".join("01"[flag] for flag in fit_mask(parse_mask(mask), steps))


def longest_skip(text):
    return max(map(len, re.split("1+", text)))


@pytest.fixture(scope="module")
def steps_mask():
    return pytest.importorskip("cache_dit").steps_mask


@pytest.mark.parametrize("name", PRESETS)
def test_presets_equal_cache_dits(name, steps_mask):
    for steps in (4, 6, 8, 9, *range(28, 301), 1000):
        assert list(fit_mask(name, steps)) == steps_mask(mask_policy=name, total_steps=steps), steps


@quick
@given(sizes, sizes, st.data())
def test_bins_that_cover_the_request_equal_cache_dits(steps_mask, compute, cache, data):
    steps = data.draw(st.integers(1, sum(compute) + sum(cache)))
    expected = steps_mask(compute_bins=compute, cache_bins=cache, total_steps=steps)
    assert list(fit_mask(parse_mask(f"{compute}/{cache}"), steps)) == expected


def test_known_masks():
    assert digits("medium", 40) == "1111111111001110000011100000111000110001"
    assert digits("fast", 20) == "11110100100100001001"
    assert digits("6,2,2,1/1,3,3", 18) == "111111011000110001"


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("steps", SCALED)
def test_presets_scale_in_proportion(name, steps):
    mask, full = digits(name, steps), digits(name, 28)
    assert len(mask) == steps
    assert mask.startswith("11") and mask.endswith("1")
    assert longest_skip(mask) <= longest_skip(full)
    if steps >= 10:
        assert mask.index("0") >= round(full.index("0") * steps / 28)
        assert abs(mask.count("1") - full.count("1") * steps / 28) <= 1.5


@pytest.mark.parametrize("steps", SCALED)
def test_a_faster_preset_never_computes_more(steps):
    counts = [sum(fit_mask(name, steps)) for name in PRESETS]
    assert counts == sorted(counts, reverse=True)


@quick
@given(sizes, sizes, st.integers(1, 4))
def test_short_bins_stretch_in_proportion(compute, cache, factor):
    mask, length = f"{compute}/{cache}", sum(compute) + sum(cache)
    assert digits(mask, length * factor) == "".join(digit * factor for digit in digits(mask, length))


@quick
@given(st.sampled_from([*PRESETS, "6,2,2,1/1,3,3", "0,1/5", "1/999999"]), st.integers(1, 200))
def test_any_step_count_fits_and_the_first_step_computes(mask, steps):
    flags = fit_mask(mask, steps)
    assert len(flags) == steps and flags[0] is True


def test_literal_masks():
    assert digits("0101", 4) == "1101"
    assert digits("0101", 1) == "1"
    assert fit_mask(None, 4) == ()
    with pytest.raises(ValueError, match="has 4 steps, but the request has 28"):
        fit_mask("1101", 28)


@pytest.mark.parametrize(
    ("given_", "expected"),
    [
        (" Medium\r", "medium"),
        ([1, 0, True], "101"),
        ("1, 1, 0", "110"),
        ("[1 0 1]", "101"),
        ("1111 0001", "11110001"),
        ("6 2  1 / 1, 3", "6,2,1/1,3"),
    ],
)
def test_spellings(given_, expected):
    assert parse_mask(given_) == expected


@pytest.mark.parametrize(
    "bad",
    ["", "quick", "102", "6,2,1", "1,,0", "1/", "1/2/3", "-1/2", "0/3", "1.5/2", [], [10, 1], 1101, True],
)
def test_what_is_not_a_mask(bad):
    with pytest.raises(ValueError, match="not a mask"):
        parse_mask(bad)
