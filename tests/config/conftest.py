import os

import pytest

from dbcache.config.profile import Profile


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for key in [key for key in os.environ if key.startswith(("DBCACHE_", "SGLANG_CACHE_DIT_"))]:
        monkeypatch.delenv(key)


@pytest.fixture
def profile_path(tmp_path):
    path = tmp_path / "Wan22.json"
    experts = [("transformer", {"model_class": "WanTransformer3DModel", "blocks": 40})]
    gram = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    Profile(experts=experts, scheduler="Euler", levels=[1, 0.5], switch=None, gram=gram).save(path)
    return path
