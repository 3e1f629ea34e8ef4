import gc
import os

import pytest


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DBCACHE_", "SGLANG_CACHE_DIT_")):
            monkeypatch.delenv(name)


def pytest_collection_finish():
    """Many tests collect garbage to count what is left. Leave out the millions of objects that imports made."""
    gc.collect()
    gc.freeze()
