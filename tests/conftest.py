import gc
import os

import pytest
from huggingface_hub.constants import HF_HOME

from dbcache.config.profile import Profile


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DBCACHE_", "SGLANG_CACHE_DIT_")):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def _trials_in_a_folder_of_their_own(tmp_path_factory):
    """Hugging Face's folder lies under the same variable, and stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_finish():
    """Many tests collect garbage to count what is left. Leave out the millions of objects that imports made."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def profile_path(tmp_path):
    path = tmp_path / "Wan22.json"
    experts = [("transformer", {"model_class": "WanTransformer3DModel", "blocks": 40})]
    gram = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    Profile(experts=experts, scheduler="Euler", levels=[1, 0.5], switch=None, gram=gram).save(path)
    return path


def pytest_sessionfinish():
    gc.unfreeze()  # or triton reports its objects as leaked
