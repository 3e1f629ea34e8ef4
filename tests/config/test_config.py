import copy
import pickle
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbcache.config import DBCacheConfig
from dbcache.config.profile import Profile

limits = st.none() | st.integers(-1, 30)
rule = {
    "fn": st.integers(1, 9),
    "bn": st.integers(0, 9),
    "threshold": st.floats(0, 2),
    "warmup": st.integers(0, 9),
    "warmup_interval": st.integers(1, 3),
    "max_consecutive": limits,
    "max_cached": limits,
    "mask": st.sampled_from([None, "fast", "0110", [1, 0], "6 2/1"]),
    "mask_policy": st.sampled_from(["dynamic", "static"]),
    "forecast": st.sampled_from(["reuse", "taylor"]),
    "taylor_order": st.integers(1, 3),
}
switches = {"enabled": st.booleans(), "payback": st.booleans()}
any_settings = st.fixed_dictionaries(
    {}, optional=rule | switches | {"secondary": st.fixed_dictionaries({}, optional=rule)}
) | st.fixed_dictionaries({"speedup": st.floats(1, 10)}, optional=switches)


def test_defaults_are_the_serving_stacks():
    assert DBCacheConfig(fn=1).model_dump() == {
        "fn": 1,
        "bn": 0,
        "threshold": 0.24,
        "warmup": 4,
        "warmup_interval": 1,
        "max_consecutive": 3,
        "max_cached": None,
        "mask": None,
        "mask_policy": "dynamic",
        "forecast": "reuse",
        "taylor_order": 1,
        "secondary": None,
        "speedup": None,
        "profile": None,
        "payback": False,
        "enabled": True,
    }


@settings(max_examples=100, derandomize=True, deadline=None)
@given(any_settings)
def test_every_way_of_storing_a_config_gives_it_back(values):
    config = DBCacheConfig(**values)
    copies = [
        DBCacheConfig(**config.model_dump()),
        DBCacheConfig.model_validate_json(config.model_dump_json()),
        DBCacheConfig.from_env(config.to_env()),
        eval(config.to_python()),
        pickle.loads(pickle.dumps(config)),
        copy.deepcopy(config),
        config.replace(),
    ]
    assert copies == [config] * len(copies)
    assert {hash(each) for each in copies} == {hash(config)}


def test_it_is_frozen():
    config = DBCacheConfig(secondary={"warmup": 2})
    assert config != DBCacheConfig(secondary={"warmup": 3})
    with pytest.raises(ValueError, match="frozen"):
        config.fn = 2
    with pytest.raises(TypeError, match="frozen"):
        config.secondary["warmup"] = 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"treshold": 0.1}, "treshold is not a setting: the nearest name is threshold"),
        ({"fn_compute_blocks": 1}, "nearest name is Fn_compute_blocks"),
        ({"fn": True}, "fn is True, but must be a whole number, 0 or more"),
        ({"fn": 1.5}, "fn is 1.5, but"),
        ({"fn": None}, "fn is None, but"),
        ({"fn": 0}, "fn is 0, which leaves no block"),
        ({"fn": 0, "mask_policy": "static"}, "fn is 0"),
        ({"fn": 0, "threshold": 1, "secondary": {"threshold": 0.1}}, "fn is 0"),
        ({"threshold": float("nan")}, "threshold is nan, but must be a finite number, 0 or more"),
        ({"residual_diff_threshold": -0.1}, "residual_diff_threshold is -0.1"),
        ({"warmup_interval": 0}, "1 or more"),
        ({"max_cached": -2}, "max_cached is -2, .* or none or -1"),
        ({"mask": "quick"}, "mask is 'quick', but must be slow, medium, fast or ultra"),
        ({"forecast": "dmd"}, "reuse or taylor"),
        ({"enabled": 2}, "true or false"),
        ({"speedup": 0.5}, "speedup is 0.5"),
        ({"speedup": float("inf")}, "speedup is inf"),
        ({"speedup": 3, "threshold": 0.24}, "speedup cannot be combined with threshold. Choose one"),
        ({"speedup": 3, "mask": "fast", "secondary": {"bn": 1}}, "with mask, secondary.bn"),
        ({"speedup": 3, "profile": "missing.json"}, "profile is 'missing.json'.*No such file"),
        ({"secondary": 3}, "secondary must be a dictionary"),
        ({"secondary": {"warmup": -1}}, "secondary.warmup is -1"),
        ({"secondary": {"warmpu": 1}}, "secondary.warmpu is not a setting"),
        ({"secondary": {"enabled": False}}, "secondary.enabled holds for the whole request"),
        ({"secondary": {"secondary": {}}}, "secondary.secondary holds for the whole request"),
        ({"secondary": DBCacheConfig(speedup=2)}, "secondary.speedup holds"),
        ({"fn": 1, "Fn_compute_blocks": 2}, "fn is 1 and Fn_compute_blocks is 2: keep one"),
        ({"force_refresh_step_hint": 5}, "force_refresh_step_hint is 5, which dbcache does not support"),
        ({"cache_type": "DBPrune"}, "cache_type is 'DBPrune'"),
        ({"cache_backend": "teacache"}, "cache_backend is 'teacache'"),
        ({"enable_dmd": True}, "enable_dmd is True"),
    ],
)
def test_errors_name_the_setting(values, message):
    with pytest.raises(ValueError, match=message):
        DBCacheConfig(**values)


@pytest.mark.parametrize("more", [{"threshold": 0}, {"threshold": 1}, {"mask": "fast", "mask_policy": "static"}])
def test_no_probe_is_needed_where_nothing_is_compared(more):
    assert DBCacheConfig(fn=0, **more).fn == 0


@pytest.mark.parametrize(
    "secondary",
    [{"max_warmup_steps": 2, "max_consecutive": -1}, DBCacheConfig(warmup=2, max_consecutive=None)],
)
def test_the_second_expert_inherits_what_it_does_not_set(secondary):
    config = DBCacheConfig(threshold=0.1, mask="fast", secondary=secondary)
    assert config.for_expert(0) is config
    assert config.for_expert(1) == DBCacheConfig(threshold=0.1, mask="fast", warmup=2, max_consecutive=None)
    assert not config.secondary_has_mask


def test_the_second_expert_may_have_its_own_mask():
    config = DBCacheConfig(mask="fast", secondary={"mask": [1, 0]})
    assert config.secondary_has_mask and config.for_expert(1).mask == "10"


def test_replace_switches_between_the_two_ways(profile_path):
    tuned = DBCacheConfig(threshold=0.1, mask="fast", payback=True, secondary={"warmup": 2})
    planned = DBCacheConfig(speedup=3, profile=profile_path)
    assert tuned.replace(speedup=3) == DBCacheConfig(speedup=3, payback=True)
    assert tuned.replace(secondary={"bn": 1}).secondary == {"bn": 1}
    assert tuned.replace(secondary=None, mask=None) == DBCacheConfig(threshold=0.1, payback=True)
    assert tuned.replace(Fn_compute_blocks=2).for_expert(1).fn == 2
    assert planned.replace(threshold=0.1) == DBCacheConfig(threshold=0.1)
    assert planned.replace(speedup=None) == DBCacheConfig()
    assert planned.replace(enabled=False).profile == planned.profile
    assert planned.replace(speedup=4).to_env() == {
        "DBCACHE_SPEEDUP": "4.0",
        "DBCACHE_PROFILE": str(profile_path),
    }
    with pytest.raises(ValueError, match="cannot be combined"):
        tuned.replace(speedup=3, threshold=0.1)
    with pytest.raises(ValueError, match="warmup is -1"):
        tuned.replace(warmup=-1)


def test_a_profile_is_an_object_a_dictionary_or_a_path(profile_path):
    profile = Profile.load(profile_path)
    config = DBCacheConfig(speedup=3, profile=profile_path)
    assert config.profile == profile
    assert config == DBCacheConfig(speedup=3, profile=profile) == eval(config.to_python())
    assert config == DBCacheConfig(**config.model_dump()) == DBCacheConfig.from_env(config.to_env())
    assert len({config, DBCacheConfig.model_validate_json(config.model_dump_json())}) == 1
    assert DBCacheConfig(speedup=3, profile=profile).to_env()["DBCACHE_PROFILE"] == "profile.json"
    with pytest.raises(ValueError, match="profile needs a speedup"):
        DBCacheConfig(profile=profile)


def test_a_serving_stacks_dictionary():
    values = {
        "cache_backend": "cache_dit",
        "Fn_compute_blocks": 2,
        "Bn_compute_blocks": 1,
        "max_warmup_steps": 6,
        "max_cached_steps": -1,
        "residual_diff_threshold": 0.12,
        "max_continuous_cached_steps": -1,
        "enable_taylorseer": True,
        "taylorseer_order": 2,
        "scm_steps_mask_policy": "fast",
        "steps_computation_mask": None,
        "scm_steps_policy": "static",
        "enable_separate_cfg": True,
        "num_inference_steps": 28,
        "force_refresh_step_hint": None,
        "force_refresh_step_policy": "once",
    }
    assert DBCacheConfig.model_validate(values).to_python() == (
        "DBCacheConfig(fn=2, bn=1, threshold=0.12, warmup=6, max_consecutive=None, mask='fast', "
        "mask_policy='static', forecast='taylor', taylor_order=2)"
    )


def test_cache_dits_own_config_object():
    cache_dit = pytest.importorskip("cache_dit")
    theirs = cache_dit.DBCacheConfig(Bn_compute_blocks=2, steps_computation_mask=[1, 1, 0])
    ours = DBCacheConfig(fn=8, bn=2, threshold=0.08, warmup=8, max_consecutive=None, mask="110")
    assert DBCacheConfig.model_validate(theirs) == DBCacheConfig.model_validate(theirs.as_dict()) == ours
    with pytest.raises(ValueError, match="cfg_compute_first"):
        DBCacheConfig.model_validate(cache_dit.DBCacheConfig(cfg_compute_first=True))
    with pytest.raises(ValueError, match="cache_type"):
        DBCacheConfig.model_validate(cache_dit.DBPruneConfig())


def test_a_config_objects_other_fields_count_once_they_are_set():
    @dataclass
    class SharedConfig:
        Fn_compute_blocks: int = 2
        countdowns: list = field(default_factory=lambda: [4, 2])

    assert DBCacheConfig.model_validate(SharedConfig()) == DBCacheConfig(fn=2)
    with pytest.raises(ValueError, match="countdowns"):
        DBCacheConfig.model_validate(SharedConfig(countdowns=[1]))
