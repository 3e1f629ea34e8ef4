"""Every pipeline that the docs call served passes the stack's own checks as it starts with dbcache."""

import re
from types import SimpleNamespace

import pytest
import torch

from dbcache import DBCacheConfig
from tests.stacks.model_table import RAN, REFUSED
from tests.stacks.vllm_omni import model_table
from tests.stacks.vllm_omni.worker import start_worker

pytestmark = pytest.mark.stack


def start_without_files(name, folder, backend):
    """Build a pipeline until it misses its checkpoint. Returns what it raised, and whether it asked for the backend."""
    from vllm_omni.diffusion import registry
    from vllm_omni.diffusion.data import OmniDiffusionConfig

    from dbcache.integrations.vllm_omni import worker

    asked = []

    class Watched(OmniDiffusionConfig):
        def __getattribute__(self, field):
            if field == "cache_backend":
                asked.append(field)
            return super().__getattribute__(field)

    def load():
        config.__class__ = Watched
        with torch.device("meta"):
            registry.initialize_model(config)

    try:
        config = OmniDiffusionConfig(model=str(folder), model_class_name=name, cache_backend=backend, extras={})
        if backend == "dbcache":
            worker.load_with_cache(SimpleNamespace(od_config=config, pipeline=None), load, DBCacheConfig(speedup=2))
        else:
            load()
    except Exception as error:
        return repr(error), bool(asked)
    return None, bool(asked)


def test_no_served_pipeline_refuses_to_start(checkpoint, tmp_path):
    from vllm_omni.diffusion import registry

    served = [row for row in model_table.rows() if row.speedup != REFUSED]
    folders = {row.pipeline: registry._DIFFUSION_MODELS[row.pipeline][0] for row in served}
    folders_that_ran = {folders[row.pipeline] for row in served if row.speedup == RAN}
    with start_worker(checkpoint("t2v"), "transformer.blocks"):  # for its process groups
        for name, folder in folders.items():
            stock, _ = start_without_files(name, tmp_path, "none")
            ours, has_checked = start_without_files(name, tmp_path, "dbcache")
            assert ours == stock and "allocate memory" not in str(stock), name
            # A check that comes after the first file is reached only by the tests that have a checkpoint.
            has_check = re.search(r"\bcache_backend", model_table.source_of(folder))
            assert has_checked or folder in folders_that_ran or not has_check, name

        for name in ("LTX2TwoStagePipeline", "BooguImagePipeline"):  # so the comparison does see a refusal
            assert "cache_dit" in start_without_files(name, tmp_path, "cache_dit")[0]
