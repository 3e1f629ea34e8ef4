"""SGLang builds a pipeline's stages only once its weights are loaded, so they are read from the code that does."""

import inspect
import pkgutil
import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType
from unittest import mock

from dbcache.integrations.sglang import stages
from tests.stacks.fates import REFUSED, RUN, UNTRIED

TESTED = ("WanPipeline", "WanImageToVideoPipeline", "FluxPipeline", "Flux2KleinPipeline", "LTX2Pipeline")
NOT_INSTALLED = ("cv2", "torchaudio", "trimesh")
CALLS_CACHE_DIT = re.compile(r"[\w)]\._maybe_enable_cache_dit\w*\(|enable_cache_on_\w+\(|cache_dit\.enable_cache\(")


def names_in(code):
    return {*code.co_names}.union(*(names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def stage_classes(pipeline, function, seen):
    """Those that `function` names, itself or through the functions and methods that it calls."""
    function = inspect.unwrap(function)
    seen.add(function)
    names = names_in(function.__code__)
    # A stage may be imported inside the function.
    modules = [stages.find(name.removeprefix(stages.RUNTIME)) for name in names if name.startswith(stages.RUNTIME)]
    for name in names:
        method = getattr(pipeline, name, None)
        for found in method, function.__globals__.get(name), *(getattr(module, name, None) for module in modules):
            if inspect.isclass(found) and issubclass(found, stages.find("pipelines_core.stages.base:PipelineStage")):
                yield found
            elif inspect.isfunction(found) and ".pipelines" in found.__module__ and inspect.unwrap(found) not in seen:
                yield from stage_classes(pipeline, found, seen)


def registered():
    """SGLang leaves out a pipeline whose module needs what is not installed. None of that is called here."""
    from sglang.multimodal_gen import registry

    sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in NOT_INSTALLED})
    for module in pkgutil.iter_modules(stages.find("pipelines").__path__):
        import_module(f"{stages.RUNTIME}pipelines.{module.name}")
    return {name: registry._PIPELINE_REGISTRY[name] for name in registry.get_registered_pipeline_names()}


def fates():
    shared = stages.find(stages.STAGE)
    for name, pipeline in registered().items():
        found = set(stage_classes(pipeline, pipeline.create_pipeline_stages, set()))
        assert found, name
        denoisers = {each for each in found if issubclass(each, shared) and "Progressive" not in each.__name__}
        denoisers = denoisers - {shared} or denoisers  # a pipeline's own stage takes the standard one's place
        is_served = any(map(stages.takes_shared_loop, denoisers))
        loops = [next(cls for cls in each.__mro__ if "forward" in vars(cls)) for each in found - {shared}]
        has_cache_dit = is_served or any(CALLS_CACHE_DIT.search(inspect.getsource(each)) for each in [pipeline, *loops])
        yield name, RUN if is_served and name in TESTED else UNTRIED if is_served else REFUSED, has_cache_dit
