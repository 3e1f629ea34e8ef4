"""The rows of docs/sglang-models.md. SGLang builds a pipeline's stages only once its weights are loaded, so they are
read from the code that does."""

import inspect
import pkgutil
import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType
from unittest import mock

from dbcache.integrations.sglang import stages
from dbcache.integrations.sglang.table import row_of
from tests.stacks.model_table import RAN, REFUSED, UNTRIED, Row

# Which of the checkpoints in SGLang's registry each pipeline runs, as a pattern of their names.
CHECKPOINTS = {
    "AnimaModular": "/Anima-",
    "Cosmos3Multiview": "Cosmos3-Nano-Transfer",
    "Cosmos3NanoSimAuto": "Sim-Auto",
    "Cosmos3NanoSimBimanual": "Sim-Bimanual",
    "Cosmos3NanoSimTransfer": "Sim-(Transfer|Depth)",
    "Cosmos3Omni": "Cosmos3-(Nano$|Nano-Policy|Super|Edge)",
    "ErnieImage": "ERNIE-Image",
    "FastH3": "FastH3",
    "Flux": r"FLUX\.1",
    "Flux2": r"FLUX\.2-dev$",
    "Flux2Klein": r"FLUX\.2-klein",
    "Flux2Nvfp": r"FLUX\.2-dev-NVFP4",
    "Flux3Action": "flux-3-action",
    "Flux3Image": "flux-3-image|f3-image",
    "Helios": "Helios-Base",
    "HeliosPyramid": "Helios-(Mid|Distilled)",
    "HiDreamO1Image": "HiDream-O1",
    "Hunyuan3D2": "Hunyuan3D",
    "HunyuanImage3": "HunyuanImage-3",
    "HunyuanVideo": "HunyuanVideo$|FastHunyuan",
    "HunyuanVideo15": r"HunyuanVideo-1\.5.*t2v",
    "HunyuanVideo15ImageToVideo": r"HunyuanVideo-1\.5.*i2v",
    "Ideogram4": "ideogram-4-",
    "Ideogram46": r"Ideogram-4\.6",
    "Ideogram4Fast": "ideogram-v4-fast",
    "Ideogram4Instant": "ideogram-v4-instant",
    "Ideogram4Nvfp4": "Comfy-Org/Ideogram-4",
    "JoyEcho": "JoyAI-Echo",
    "JoyImageEdit": "JoyAI-Image-Edit",
    "Kandinsky6SR": "Kandinsky-6.*VSR",
    "Kandinsky6TI2VA": "Kandinsky-6.*Pro",
    "Krea2": "Krea-2",
    "LingBotVLA2": "lingbot-vla",
    "LingBotWorldCausalDMD": "lingbot-world",
    "LLaDAImage": "LLaDA-Image",
    "LongCatImage": "LongCat-Image$",
    "LongCatImageEdit": "LongCat-Image-Edit",
    "LongLive2": "LongLive-2",
    "LTX2": "LTX-2",
    "LTX2TwoStage": "LTX-2",
    "LTX2TwoStageHQ": r"LTX-2\.3",
    "Magi2": "MAGI-2",
    "MingImage": "Ming-Image",
    "MiniMaxH3": "MiniMax-H3$",
    "MiniMaxH3Image": "MiniMax-H3-Image",
    "MOSSImage": "MOSS-Image",
    "Motubrain2": "[Mm]otubrain2",
    "Nomas": "Hy-Nomas",
    "Pi05": "pi05",
    "PiH3": "pi-H3",
    "PikaH3Flex": "Pika-H3",
    "Praxis": "praxis",
    "QwenImage": "Qwen-Image(-NVFP4|-2512)?$",
    "QwenImage21": r"Qwen-Image-2\.1",
    "QwenImageEdit": "Qwen-Image-Edit$",
    "QwenImageEditPlus": "Qwen-Image-Edit-|FireRed",
    "QwenImageLayered": "Qwen-Image-Layered",
    "Sana": r"SANA1\.5|Sana_",
    "SanaVideo": "SANA-Video_2B",
    "SanaVideo2": r"SANA-Video_2\.0",
    "SanaWM": "SANA-WM",
    "SenseNovaU1": "SenseNova",
    "StableDiffusion3": "stable-diffusion-3",
    "VDNH3": "vdn-minimax",
    "ViduS3": "Vidu-S3",
    "Wan": r"/Wan2\..-TI?2V",
    "WanAnimate2": "Animate-2",
    "WanDMD": "FastWan|TurboWan.*T2V",
    "WanImageToVideo": r"/Wan2\..-(I2V|Fun)",
    "WanImageToVideoDmd": "TurboWan.*I2V",
    "WanSpeechToVideo": "S2V",
    "ZImage": "Z-Image",
}
IN_A_SERVER = {
    "Diffusers",
    "Flux",
    "Flux2Klein",
    "HunyuanVideo15",
    "LTX2",
    "LTX2TwoStage",
    "LTX2TwoStageHQ",
    "MiniMaxH3",
    "QwenImage",
    "QwenImageEdit",
    "Wan",
    "WanImageToVideo",
    "ZImage",
}
AS_A_STAGE = {"Flux3Image", "HunyuanImage3", "Kandinsky6SR", "Kandinsky6TI2VA", "MiniMaxH3Image", "PiH3"}
WITHOUT_THRESHOLD_RULE = {
    "HiDreamO1Image": "The threshold rule finds no list of blocks in it, and nor does cache-dit.",
    "LLaDAImage": "SGLang allows it no cache of blocks.",
}

_STAGE_ALONE = "Its denoising stage ran, without the encoders and the VAE."
_PI_FLOW = "Under `speedup`, the distilled checkpoint computes every step."
_TWO_STAGES = "Under `speedup`, the short second stage computes every step."
_H3_LOOP = "It has the loop and the model class of MiniMaxH3."
NOTES = {
    "Diffusers": "This is any pipeline of diffusers, with `--backend diffusers`. Qwen-Image ran.",
    "FastH3": _H3_LOOP,
    "Flux3Image": "On several Ulysses ranks, SGLang allows only `speedup`.",
    "Kandinsky6SR": f"{_PI_FLOW} cache-dit rejects its model.",
    "Kandinsky6TI2VA": _PI_FLOW,
    "LTX2": "From an image, SGLang allows only `speedup`.",
    "LTX2TwoStage": _TWO_STAGES,
    "LTX2TwoStageHQ": f"{_TWO_STAGES} Its sampler adds noise, so prefer fewer steps.",
    "PikaH3Flex": "Its sampler ran with MiniMaxH3. It adds noise, so prefer fewer steps.",
    "VDNH3": "It has the loop of MiniMaxH3.",
}
# Why the others are refused, by a pattern of their names. The first that fits applies.
REFUSALS = {
    "Action|VLA|Pi05|Praxis|Motubrain": "It predicts a robot's actions, in a loop that dbcache does not follow.",
    "Causal|LongLive|Realtime|Dreams|NanoSim": "It generates chunk by chunk, in a loop that dbcache does not follow.",
    "DMD|Dmd": "It draws new noise at each of its few steps, in a loop that dbcache does not follow.",
    "": "It has a loop of its own, which dbcache does not follow.",
}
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


def registry():
    """SGLang leaves out a pipeline whose module needs what is not installed. None of that is called here."""
    from sglang.multimodal_gen import registry

    sys.modules.update({name: mock.MagicMock(__spec__=ModuleSpec(name, None)) for name in NOT_INSTALLED})
    for module in pkgutil.iter_modules(stages.find("pipelines").__path__):
        import_module(f"{stages.RUNTIME}pipelines.{module.name}")
    registry.get_registered_pipeline_names()
    return registry


def pipelines():
    """Each one's class, by its name in the table."""
    return {name.replace("Pipeline", ""): each for name, each in registry()._PIPELINE_REGISTRY.items()}


def checkpoints_of(name):
    paths = registry()._MODEL_HF_PATH_TO_NAME
    return [path for path in paths if name in CHECKPOINTS and re.search(CHECKPOINTS[name], path)]


def row(name, pipeline):
    shared = stages.find(stages.STAGE)
    found = set(stage_classes(pipeline, pipeline.create_pipeline_stages, set()))
    denoisers = {each for each in found if row_of(each) or issubclass(each, shared)}
    denoisers = {each for each in denoisers if "Progressive" not in each.__name__}
    denoisers = denoisers - {shared} or denoisers  # a pipeline's own stage takes the standard one's place
    models = tuple(dict.fromkeys(path.partition("/")[2] for path in checkpoints_of(name)))
    if not any(map(row_of, denoisers)):
        loops = [next(cls for cls in each.__mro__ if "forward" in vars(cls)) for each in found - {shared}]
        has_cache_dit = any(CALLS_CACHE_DIT.search(inspect.getsource(each)) for each in [pipeline, *loops])
        reason = next(reason for pattern, reason in REFUSALS.items() if re.search(pattern, name))
        return Row(name, REFUSED, REFUSED, has_cache_dit, models, reason)
    status = RAN if name in IN_A_SERVER | AS_A_STAGE else UNTRIED
    if name in WITHOUT_THRESHOLD_RULE:
        return Row(name, status, REFUSED, False, models, WITHOUT_THRESHOLD_RULE[name])
    notes = [_STAGE_ALONE if name in AS_A_STAGE else "", NOTES.get(name, "")]
    return Row(name, status, status, name != "Kandinsky6SR", models, " ".join(notes).strip())


def rows():
    known = pipelines()
    assert {*CHECKPOINTS, *IN_A_SERVER, *AS_A_STAGE, *NOTES} <= known.keys()
    listed = {path for name in known for path in checkpoints_of(name)}
    assert listed == registry()._MODEL_HF_PATH_TO_NAME.keys(), "a checkpoint has no row"
    return [row(name, pipeline) for name, pipeline in known.items()]
