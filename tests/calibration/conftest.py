import pytest

from dbcache import disable_cache
from tests.calibration.support import shared_pipeline


@pytest.fixture
def pipe():
    yield shared_pipeline()
    disable_cache(shared_pipeline())
