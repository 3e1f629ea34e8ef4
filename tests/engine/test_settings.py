"""The settings that `enable_cache` and `override` put in force."""

import pytest

from dbcache import DBCacheConfig, enable_cache
from tests.support import Toy, cached, sample, timeline

OWN = {"fn": 2, "threshold": 0.9, "warmup": 4, "max_consecutive": 1, "forecast": "taylor"}
SECOND = {"warmup": 3, "max_consecutive": 20}


@pytest.mark.parametrize(
    ("changes", "own", "second"),
    [
        ({"warmup": 2}, {"warmup": 2}, {}),
        ({"max_warmup_steps": 2}, {"warmup": 2}, {}),
        ({"cache_config": {"max_warmup_steps": 2}}, {"warmup": 2}, {}),
        ({"cache_config": {}}, {}, {}),
        ({"secondary": {"warmup": 1}}, {}, {"warmup": 1}),
        ({"secondary": {"max_warmup_steps": 1}}, {}, {"warmup": 1}),
        ({"secondary": {"taylor_order": 2}}, {}, {"taylor_order": 2}),
        ({"secondary": {}}, {}, {}),
        ({"cache_config": {"secondary": {"warmup": 1}}}, {}, {"warmup": 1}),
        ({"enabled": False}, {"enabled": False}, {}),
    ],
    ids=str,
)
def test_an_override_changes_only_what_it_names(changes, own, second):
    config = DBCacheConfig(**OWN, secondary=SECOND)
    cache = enable_cache([Toy(), Toy()], config)
    with cache.override(**changes):
        assert cache.config == DBCacheConfig(**OWN | own, secondary=SECOND | second)
    assert cache.config == config


def test_overrides_nest_and_the_request_runs_with_what_they_leave():
    model, scheduler, cache = cached(DBCacheConfig(**OWN))
    with cache.override(cache_config={"max_warmup_steps": 2}), cache.override(bn=1):
        sample(model, scheduler)
    assert timeline(cache.stats) == "110101010101"
    assert cache.stats.config.items() >= (OWN | {"warmup": 2, "bn": 1}).items()


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("treshold", "threshold"), ("speed_up", "speedup"), ("warmpu", "warmup"), ("quality", None), ("seed_value", None)],
)
def test_a_name_is_suggested_only_when_it_is_near(name, nearest, caplog):
    cache = enable_cache(Toy(), DBCacheConfig())
    with pytest.raises(ValueError) as as_key, cache.override(**{name: 1}):
        pass
    DBCacheConfig.from_env({f"DBCACHE_{name.upper()}": "1"})
    for message, spelt in [(str(as_key.value), nearest), (caplog.text, f"DBCACHE_{nearest}".upper())]:
        assert (f"the nearest name is {spelt}" if nearest else "lists the names") in message
