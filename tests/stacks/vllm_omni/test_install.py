"""dbcache beside the stack, before any model is loaded."""

import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.stack


def requirements(distribution):
    listed = map(Requirement, metadata.requires(distribution))
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]


def test_our_requirements_admit_the_stacks():
    """The installed version of each package that we need suits all three."""
    ours = {canonicalize_name(each.name) for each in requirements("dbcache-dit")}
    every = [each for name in ("dbcache-dit", "vllm", "vllm-omni") for each in requirements(name)]
    shared = [each for each in every if canonicalize_name(each.name) in ours]
    assert {"torch==2.13.0", "diffusers==0.40.0"} <= set(map(str, shared))
    assert [str(each) for each in shared if metadata.version(each.name) not in each.specifier] == []


def test_loading_the_plugin_imports_no_more_and_can_be_repeated():
    code = """
import sys
from vllm_omni.diffusion.data import OmniDiffusionConfig as Config
from dbcache.integrations.vllm_omni import register
original = Config.__post_init__
before = set(sys.modules)
register()
register()
assert set(sys.modules) == before, set(sys.modules) - before
assert Config.__post_init__.__wrapped__ is original
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_variable_alone_does_not_get_past_the_stacks_guard_on_offloading(monkeypatch):
    from vllm_omni.diffusion.data import DiffusionParallelConfig, OmniDiffusionConfig
    from vllm_omni.diffusion.offloader.config import resolve_offload

    from dbcache.integrations.vllm_omni import register

    def offload():
        parallel = DiffusionParallelConfig(data_parallel_size=2)
        return resolve_offload(OmniDiffusionConfig(parallel_config=parallel, enable_distributed_layerwise_offload=True))

    register()
    assert offload().any_allgather
    monkeypatch.setenv("DBCACHE_SPEEDUP", "3")
    pytest.raises(ValueError, offload).match("cannot be combined with DLO AllGather")


def test_the_table_of_pipelines_is_current():
    code = "from tests.stacks.model_table import check; check('vllm_omni')"
    subprocess.run([sys.executable, "-c", code], check=True)
