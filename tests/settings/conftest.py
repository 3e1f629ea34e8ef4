import os

import pytest

from dbcache.profile import Profile


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for key in [key for key in os.environ if key.startswith(("DBCACHE_", "SGLANG_CACHE_DIT_"))]:
        monkeypatch.delenv(key)


@pytest.fixture
def profile_path(tmp_path):
    path = tmp_path / "Wan22.json"
    path.write_text(Profile().model_dump_json())
    return path
