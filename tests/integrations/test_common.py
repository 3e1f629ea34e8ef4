import os

import diffusers
import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from dbcache.integrations import common
from dbcache.integrations.service import Service
from subjects.weights import noise
from tests.support import Toy


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("DBCACHE_", "SGLANG_"))]:
        monkeypatch.delenv(name)


def test_only_our_own_variables_count(monkeypatch):
    monkeypatch.setenv("SGLANG_CACHE_DIT_RDT", "0.1")
    monkeypatch.setenv("DBCACHE_MASK", " ")
    assert not common.own_variables()
    monkeypatch.setenv("DBCACHE_SPEEDUP", "3")
    assert common.own_config() == DBCacheConfig(speedup=3)


@pytest.mark.parametrize(
    ("below", "above", "expected"),
    [
        ({"threshold": 0.1, "warmup": 2}, {"threshold": 0.24}, {"warmup": 2}),
        ({"mask": "fast", "secondary": {"fn": 2}, "payback": True}, {"speedup": 3}, {"speedup": 3, "payback": True}),
        ({"speedup": 3}, {"threshold": 0.1}, {"threshold": 0.1}),
        ({"speedup": 3}, {"enabled": True}, {"speedup": 3}),
        ({"secondary": {"fn": 2, "bn": 1}}, {"secondary": {"fn": 3}}, {"secondary": {"fn": 3, "bn": 1}}),
    ],
)
def test_laying_settings_over_others(below, above, expected):
    assert DBCacheConfig(**below).overridden(DBCacheConfig(**above)) == DBCacheConfig(**expected)


def test_moved_internals_give_one_error_that_names_the_tested_versions():
    common.require_internals("pytest", ["1.0"], ["pytest:raises"])
    with pytest.raises(RuntimeError, match=rf"pytest {pytest.__version__}.*pytest:gone.*pytest.gone.*with pytest 1\.0"):
        common.require_internals("pytest", ["1.0"], ["pytest:raises", "pytest:gone", "pytest.gone:thing"])


def test_a_profile_that_could_not_be_written_is_refused_before_any_work(monkeypatch, tmp_path):
    monkeypatch.setenv("DBCACHE_CALIBRATE", str(tmp_path / "missing" / "profile.json"))
    with pytest.raises(ValueError, match="DBCACHE_CALIBRATE"):
        Service(print)


def test_a_warmup_and_a_speedup_keep_each_other():
    server = DBCacheConfig(speedup=3, warmup=2)
    assert server.overridden(DBCacheConfig(warmup=5)) == DBCacheConfig(speedup=3, warmup=5)
    assert server.overridden(DBCacheConfig(speedup=2)) == DBCacheConfig(speedup=2, warmup=2)


@torch.no_grad()
def test_a_server_that_calibrates_answers_with_the_seeds_own_noise(monkeypatch, tmp_path):
    monkeypatch.setenv("DBCACHE_CALIBRATE", str(tmp_path / "profile.json"))
    model, scheduler, generator = Toy(), diffusers.DDPMScheduler(clip_sample=False), torch.Generator().manual_seed(0)
    cache = enable_cache(model, speedup=3)

    def generate():
        scheduler.set_timesteps(12)
        x = noise(1, 5, 8)
        with cache.request(scheduler=scheduler):
            for t in scheduler.timesteps:
                x = scheduler.step(model(x, t), t, x, generator=generator).prev_sample
        return x

    with cache.override(enabled=False):
        uncached = generate()
    generator.manual_seed(0)
    assert torch.equal(Service(print).run(cache, generate), uncached)
