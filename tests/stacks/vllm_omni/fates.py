"""Read from vLLM-Omni's registry and source, since many of its pipelines cannot be imported without a GPU."""

import re
from pathlib import Path

from dbcache.integrations.vllm_omni import pipelines
from tests.stacks.fates import REFUSED, RUN, SPEEDUP_ALONE, UNTRIED

TESTED = ("Wan22Pipeline", "Wan22I2VPipeline", "FluxPipeline", "LTX2Pipeline", "SanaVideoPipeline", "Krea2Pipeline")


def fates():
    from cache_dit import BlockAdapterRegister
    from vllm_omni.diffusion import registry
    from vllm_omni.diffusion.cache.cachedit import backend, model_specific

    model_specific.register_custom_dit_enablers()
    known = tuple(BlockAdapterRegister.supported_pipelines()[1])
    for name, (folder, _, class_name) in registry._DIFFUSION_MODELS.items():
        files = (Path(registry.__file__).parent / "models" / folder.replace(".", "/")).rglob("*.py")
        source = "".join(file.read_text(encoding="utf-8") for file in files)
        models = re.findall(r"\w+Transformer\w*Model\b", source)
        has_cache_dit = name not in registry._NO_CACHE_ACCELERATION and (
            class_name in backend.CUSTOM_DIT_ENABLERS
            or re.search("_cache_dit_adapter_config|SupportsRequestScopedCacheDiT", source)
            or any(model.startswith(each.rstrip("*")) for model in models for each in known)
        )
        if pipelines.why_not(name):
            yield name, REFUSED, has_cache_dit
        else:
            fate = SPEEDUP_ALONE if pipelines.why_no_blocks(class_name) else RUN if class_name in TESTED else UNTRIED
            yield name, fate, has_cache_dit
