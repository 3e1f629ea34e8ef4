"""A floor among other settings, and the requests that it takes for alike."""

from pathlib import Path

import pytest

from dbcache import DBCacheConfig
from dbcache.config.conditions import Conditions, RequestRange

PROFILE = Path(__file__).parents[1] / "forecast" / "profile-v5.json"
FLOOR = DBCacheConfig(profile=PROFILE)


@pytest.mark.parametrize("beside", [{"payback": False}, {"payback": True}, {"cache_type": "DBCache"}, {"mask": None}])
def test_settings_that_tune_nothing_leave_the_floor(beside):
    for config in (DBCacheConfig(profile=PROFILE, **beside), FLOOR.replace(**beside), FLOOR.overridden(beside)):
        assert config == FLOOR and config.floor is not None


def test_sglangs_switch_leaves_the_floor():
    assert DBCacheConfig.from_env({"SGLANG_CACHE_DIT_ENABLED": "true", "DBCACHE_PROFILE": str(PROFILE)}).floor


def test_a_warmup_is_refused_and_does_not_end_the_floor():
    with pytest.raises(ValueError, match="holds a floor, which decides the steps: remove warmup"):
        FLOOR.overridden({"warmup": 2})


@pytest.mark.parametrize("waiver", [{"speedup": 3}, {"computed_steps": 5}, {"plan": "1101"}])
def test_the_floor_holds_again_once_what_waived_it_is_cleared(waiver):
    waived = FLOOR.overridden(waiver)
    assert waived.floor is None
    assert waived.replace(**dict.fromkeys(waiver)) == waived.overridden(dict.fromkeys(waiver)) == FLOOR


def request(guided, switch=None, **scales):
    guidance = tuple(scales.items())
    return Conditions(
        scheduler="s", levels=(1, 0.5), switch=switch, weights=(-0.5, -0.5), guided=guided, guidance=guidance
    )


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        (request(False, guidance_scale=3.5, true_cfg_scale=1), request(False, guidance_scale=3.5), True),
        (request(False, true_cfg_scale=4), request(False, guidance_scale=1), True),  # with no negative prompt
        (request(True, true_cfg_scale=4), request(True, guidance_scale=4), True),
        (request(True, 1, guidance_scale=4), request(True, 1, guidance_scale=4, guidance_scale_2=4), True),
        (request(True, guidance_scale=4), request(True, guidance_scale=4, guidance_scale_2=4), True),
        (request(True, 1, guidance_scale=4), request(True, 1, guidance_scale=4, guidance_scale_2=9), False),
        (request(True, guidance_scale=4), request(True, guidance_scale=4, guidance_scale_2=9), False),
        (request(False, guidance_scale=3.5), request(False, guidance_scale=1), False),
        (request(True, guidance_scale=4, true_cfg_scale=4), request(True, guidance_scale=4), False),
    ],
)
def test_guidance_is_compared_by_its_effect_whatever_a_host_calls_it(one, other, are_alike):
    for known, new in ((one, other), (other, one)):
        assert (not RequestRange.around([known]).differences(new)) == are_alike
        assert (not known.differences(new)) == are_alike
