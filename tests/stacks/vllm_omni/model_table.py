"""The rows of docs/vllm-omni-models.md. The stack's source is read, since some pipelines need a GPU to be imported."""

import re
from pathlib import Path

from dbcache.integrations.vllm_omni import pipelines
from tests.stacks.model_table import RAN, REFUSED, UNTRIED, Row

# By the class that the registry names, so that other names for it count too.
TESTED = {
    "BagelPipeline",
    "Cosmos3OmniDiffusersPipeline",
    "DreamZeroPipeline",
    "FluxPipeline",
    "HiDreamO1ImagePipeline",
    "HunyuanImage3Pipeline",
    "HunyuanVideo15Pipeline",
    "Krea2Pipeline",
    "LTX2Pipeline",
    "LTX2TwoStagePipeline",
    "Magi2Pipeline",
    "MammothModa2DiTPipeline",
    "MiniMaxH3Pipeline",
    "QwenImageEditPipeline",
    "QwenImagePipeline",
    "SanaVideoPipeline",
    "SanaWmPipeline",
    "SenseNovaU1Pipeline",
    "Wan22I2VPipeline",
    "Wan22Pipeline",
    "ZImagePipeline",
}
LOADED_OTHERWISE = {"MiniMaxH3ModularPipeline"}  # than the checkpoint that was tested with their class
# Their source has code for cache-dit, but they refuse it, or fail to start with it.
CACHE_DIT_DOES_NOT_START = re.compile("Boogu|DreamZero|LTX2(TwoStage|Distilled(TwoStage)?Pipe)|SanaWm|SenseNova")
# By the start of a pipeline's name. The longest that fits counts.
MODELS = {
    "Anima": "Anima",
    "AuK": "AuK",
    "Bagel": "BAGEL",
    "BooguImage": "Boogu-Image",
    "Cosmos3": "Cosmos 3",
    "DiffusersAdapter": "any, with `--diffusion-load-format diffusers`",
    "DreamZero": "DreamZero",
    "ErnieImage": "ERNIE-Image",
    "Flux": "FLUX.1",
    "Flux2": "FLUX.2",
    "Flux2Klein": "FLUX.2 klein",
    "FluxKontext": "FLUX.1 Kontext",
    "GlmImage": "GLM-Image",
    "Gr00t": "GR00T N1.7",
    "Helios": "Helios",
    "HiDreamImage": "HiDream-I1",
    "HiDreamO1": "HiDream-O1-Image",
    "HunyuanImage3": "HunyuanImage 3.0",
    "HunyuanVideo15": "HunyuanVideo 1.5",
    "InternVLA": "InternVLA-A1",
    "Krea2": "Krea 2",
    "Lance": "Lance",
    "LingBotVideo": "LingBot-Video",
    "LingBotWorld": "LingBot-World",
    "LongCatImage": "LongCat-Image",
    "LongCatVideo": "LongCat-Video-Avatar",
    "LTX2": "LTX-2, LTX-2.3, LTX-2.5",
    "Magi2": "MAGI-2",
    "MammothModa2": "MammothModa2",
    "MingImage": "Ming-Image",
    "MiniMaxH3": "MiniMax-H3",
    "MiniMaxH3Modular": "FastH3",
    "NextStep": "NextStep-1.1",
    "OmniGen2": "OmniGen2",
    "OmniVoice": "OmniVoice",
    "OvisImage": "Ovis-Image",
    "Pi0": "π0",
    "Pi05": "π0.5",
    "QwenImage": "Qwen-Image",
    "QwenImageEdit": "Qwen-Image-Edit",
    "QwenImageLayered": "Qwen-Image-Layered",
    "Sana": "SANA-Video",
    "SanaWm": "SANA-WM",
    "SenseNova": "SenseNova-U1",
    "StableAudio": "Stable Audio Open",
    "StableDiffusion3": "Stable Diffusion 3.5",
    "StableDiffusionXL": "SDXL",
    "Wan": "Wan2.1, Wan2.2",
    "WanS2V": "Wan2.2 S2V",
    "WanVACE": "Wan VACE",
    "ZImage": "Z-Image",
}
SECOND_STAGE = "The second stage always computes in full."
NOTES = {
    "Cosmos3OmniDiffusersPipeline": "Only text-to-video ran.",
    "Cosmos3OmniPipeline": "Only text-to-video ran.",
    "DreamZeroPipeline": "It cannot be calibrated or audited, since a request changes its session.",
    "LTX2DistilledPipeline": SECOND_STAGE,
    "LTX2DistilledTwoStagePipeline": SECOND_STAGE,
    "LTX2TwoStagePipeline": SECOND_STAGE,
    "Magi2Pipeline": "Its sampler and transformer ran, without the encoders and decoders, which need a GPU.",
}


def source_of(folder):
    from vllm_omni.diffusion import registry

    files = (Path(registry.__file__).parent / "models" / folder.replace(".", "/")).rglob("*.py")
    return "".join(file.read_text(encoding="utf-8") for file in files)


def has_cache_dit(name, folder, class_name):
    from cache_dit import BlockAdapterRegister
    from vllm_omni.diffusion import registry
    from vllm_omni.diffusion.cache.cachedit import backend, model_specific

    if name in registry._NO_CACHE_ACCELERATION or CACHE_DIT_DOES_NOT_START.match(name):
        return False
    model_specific.register_custom_dit_enablers()
    source = source_of(folder)
    if class_name in backend.CUSTOM_DIT_ENABLERS or "_cache_dit_adapter_config" in source:
        return True
    known = tuple(each.rstrip("*") for each in BlockAdapterRegister.supported_pipelines()[1])
    return any(model.startswith(known) for model in re.findall(r"\w+Transformer\w*Model\b", source))


def rows():
    from vllm_omni.diffusion import registry

    for name, (folder, _, class_name) in registry._DIFFUSION_MODELS.items():
        row = pipelines.row_of(name)
        reason = row.refused or row.no_threshold_rule
        served = RAN if class_name in TESTED and name not in LOADED_OTHERWISE else UNTRIED
        notes = [f"It {reason}." if reason else NOTES.get(name)]
        notes.append(row.step_loop and "`speedup` also serves its step execution.")
        yield Row(
            pipeline=name,
            speedup=REFUSED if row.refused else served,
            threshold_rule=REFUSED if reason else served,
            has_cache_dit=has_cache_dit(name, folder, class_name),
            models=(MODELS[max(filter(name.startswith, MODELS), key=len)],),
            note=" ".join(filter(None, notes)),
        )
