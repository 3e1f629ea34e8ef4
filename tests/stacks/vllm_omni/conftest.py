"""These tests need the environment that `make test-vllm-omni` builds."""

import functools
import logging
import os

import pytest

VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # so that stdout has the figures alone
}


@pytest.fixture(scope="package", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (VARIABLES | {"OMNI_CPU_FOLDER": os.fspath(tmp_path_factory.mktemp("omni"))}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    from tests.stacks import families
    from tests.stacks.vllm_omni import checkpoints, native

    @functools.cache
    def saved(kind):
        folder = tmp_path_factory.mktemp(kind)
        (vars(families) | vars(checkpoints) | vars(native))[f"save_{kind}"](folder)
        return folder

    return saved


@pytest.fixture
def lines():
    """What the plugin and the cache log in this process."""
    import vllm  # noqa: F401  its first import resets the loggers

    found = []
    handler = logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    loggers = [logging.getLogger(name) for name in ("vllm.dbcache", "dbcache")]
    for logger in loggers:
        logger.addHandler(handler)
    yield found
    for logger in loggers:
        logger.removeHandler(handler)
