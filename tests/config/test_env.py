import pytest

from dbcache.config import DBCacheConfig, variables
from dbcache.config.variables import switched_off


def sglang(line):
    return dict(("SGLANG_CACHE_DIT_" + pair).split("=") for pair in line.split())


def test_a_wan_deployments_line():
    environ = sglang(
        "ENABLED=true WARMUP=4 MC=8 RDT=0.24 FN=1 BN=0 SECONDARY_WARMUP=2 SECONDARY_MC=20 SECONDARY_RDT=0.24 "
        "SECONDARY_FN=1 SECONDARY_BN=0 SCM_PRESET=medium SCM_POLICY=dynamic"
    )
    config = DBCacheConfig.from_env(environ)
    assert config.replace(secondary=None) == DBCacheConfig(max_consecutive=8, mask="medium")
    assert config.for_expert(1) == DBCacheConfig(warmup=2, max_consecutive=20, mask="medium")


def test_ours_beat_sglangs_which_beat_the_file(tmp_path):
    (tmp_path / "cache.toml").write_text("fn = 2\nbn = 2\nwarmup = 2\n[secondary]\nfn = 2\nbn = 2")
    environ = sglang("FN=3 BN=3 SECONDARY_FN=3") | {"DBCACHE_FN": "4", "DBCACHE_SECONDARY_FN": "5"}
    config = DBCacheConfig.from_env(environ | {"DBCACHE_CONFIG": f'"{tmp_path}/cache.toml"\r'})
    assert config == DBCacheConfig(fn=4, bn=3, warmup=2, secondary={"fn": 5, "bn": 2})


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"DBCACHE_THRESHOLD": ' "0.1" \r'}, {"threshold": 0.1}),
        ({"DBCACHE_THRESHOLD": "", "DBCACHE_FN": '""\r', "SGLANG_CACHE_DIT_FN": "2"}, {"fn": 2}),
        ({"DBCACHE_PAYBACK": "Yes", "DBCACHE_ENABLED": "'OFF'"}, {"payback": True, "enabled": False}),
        ({"DBCACHE_MASK": "6 2 2 1/1 3 3"}, {"mask": "6,2,2,1/1,3,3"}),
        ({"DBCACHE_MASK": "None", "SGLANG_CACHE_DIT_SCM_PRESET": "fast"}, {"mask": None}),
        ({"DBCACHE_SPEEDUP": "3"} | sglang("ENABLED=1 SCM_PRESET=none"), {"speedup": 3}),
        (
            sglang("ENABLED=false MC=-1 SCM_POLICY=Static"),
            {"enabled": 0, "max_consecutive": -1, "mask_policy": "static"},
        ),
        (sglang("TAYLORSEER=on TS_ORDER=2"), {"forecast": "taylor", "taylor_order": 2}),
        (sglang("SCM_PRESET=fast SCM_COMPUTE_BINS='6,2' SCM_CACHE_BINS=1,3"), {"mask": "6,2/1,3"}),
    ],
)
def test_values_as_people_write_them(environ, expected):
    assert DBCacheConfig.from_env(environ) == DBCacheConfig(**expected)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (sglang("RDT=nan"), "SGLANG_CACHE_DIT_RDT is 'nan', but must be a finite number, 0 or more"),
        (sglang("SECONDARY_RDT=0,24"), "SGLANG_CACHE_DIT_SECONDARY_RDT is '0,24'"),
        (sglang("TAYLORSEER=maybe"), "TAYLORSEER is 'maybe', but must be true or false"),
        (sglang("SCM_CACHE_BINS=1,3"), "SCM_COMPUTE_BINS is not set"),
        (sglang("SCM_COMPUTE_BINS=6,x SCM_CACHE_BINS=1"), "SCM_COMPUTE_BINS.* is '6,x/1'"),
        ({"DBCACHE_THRESHOLD": "0_1"}, "DBCACHE_THRESHOLD is '0_1'"),
        ({"DBCACHE_SPEEDUP": "3"} | sglang("RDT=0.24"), "DBCACHE_SPEEDUP cannot .* SGLANG_CACHE_DIT_RDT"),
        ({"DBCACHE_SPEEDUP": "3", "DBCACHE_PROFILE": "gone.json"}, "DBCACHE_PROFILE is 'gone.json'"),
        ({"DBCACHE_CONFIG": "gone.yaml"}, "DBCACHE_CONFIG is 'gone.yaml'"),
    ],
)
def test_errors_name_the_variable(environ, message):
    with pytest.raises(ValueError, match=message):
        DBCacheConfig.from_env(environ)


def test_an_unknown_variable_gets_a_warning(caplog):
    assert DBCacheConfig.from_env({"DBCACHE_TRESHOLD": "0.1", "PATH": "/bin"}) == DBCacheConfig()
    assert caplog.messages == [
        "DBCACHE_TRESHOLD is not a setting, and is ignored: the nearest name is DBCACHE_THRESHOLD"
    ]


@pytest.mark.parametrize(
    ("line", "forecasts", "warnings"),
    [
        ("DMD=true DMD_HISTORY=8 TAYLORSEER=false", ["taylor", "taylor"], 1),
        ("DMD=true SECONDARY_TAYLORSEER=false", ["taylor", "taylor"], 1),
        ("DMD=true SECONDARY_DMD=false", ["taylor", "reuse"], 1),
        ("SECONDARY_DMD=true", ["reuse", "taylor"], 1),
        ("TAYLORSEER=true SECONDARY_DMD=false", ["taylor", "taylor"], 0),
        ("DMD=false DMD_RANK=2", ["reuse", "reuse"], 0),
    ],
)
def test_dmd_becomes_taylor_with_one_warning(line, forecasts, warnings, caplog):
    variables._warn_of_dmd.cache_clear()
    for _ in range(2):
        config = DBCacheConfig.from_env(sglang(line))
    assert [config.for_expert(index).forecast for index in (0, 1)] == forecasts
    assert len(caplog.messages) == warnings


def test_a_config_in_code_ignores_the_environment(monkeypatch):
    monkeypatch.setenv("DBCACHE_FN", "5")
    assert (DBCacheConfig().fn, DBCacheConfig.from_env().fn) == (1, 5)


def test_the_off_switch(monkeypatch):
    monkeypatch.setenv("SGLANG_CACHE_DIT_ENABLED", "false")
    for text, off in [("", False), ("true", False), ('"False"\r', True), ("0", True)]:
        monkeypatch.setenv("DBCACHE_ENABLED", text)
        assert switched_off() is off
    monkeypatch.setenv("DBCACHE_ENABLED", "flase")
    with pytest.raises(ValueError, match="DBCACHE_ENABLED is 'flase'"):
        switched_off()
