"""A small build, and one call, of any DiT pipeline of diffusers.

`make` reads the pipeline's signatures. A component is built from its annotation, and an argument takes the value
that `ARGUMENTS` has for its name. `subjects.recipes` lists what a pipeline needs beyond that.
"""

import inspect
import re

import diffusers
from diffusers.modular_pipelines import ModularPipeline, SequentialPipelineBlocks

from subjects import cases, parts
from subjects.builders import STEPS
from subjects.cases import MASK, POOLED, PROMPT, TEXT, WORDS, each, taken
from subjects.recipes import CLIP, OMIT, PICTURE, SIDE, recipe_of
from subjects.weights import noise


def _signed(value, negative, names):
    return each(value, names) | {f"negative_{name}": negative for name in names.split()}


_MASKS = "prompt_attention_mask prompt_attention_mask_2 prompt_embeds_mask prompt_embeds_mask_2 encoder_attention_mask"
ARGUMENTS = {
    **_signed(PROMPT, noise(1, WORDS, TEXT, seed=5), "prompt_embeds prompt_embeds_2 prompt_embeds_t5"),
    **_signed(PROMPT, noise(1, WORDS, TEXT, seed=5), "prompt_embeds_qwen"),
    **_signed(POOLED, noise(1, TEXT, seed=6), "pooled_prompt_embeds prompt_embeds_clip"),
    **_signed(MASK.long(), MASK.long(), _MASKS),
    **each(None, "prompt negative_prompt"),
    **each(SIDE, "height width"),
    **each(False, "use_resolution_binning clean_caption _auto_resize return_dict"),
    "max_area": SIDE * SIDE,
    "max_sequence_length": WORDS,
    "num_frames": len(CLIP),
    "num_inference_steps": STEPS,
    "output_type": "latent",
    "strength": 0.9,
}
# Further arguments, for the pipelines whose names hold these words.
CONDITIONS = {
    "Img2Img|Inpaint|Image2Video|ImageToVideo|I2[IV]|Edit|Fill|Kontext|VideoToWorld|Refiner": {"image": PICTURE},
    "Inpaint|Fill": {"mask_image": PICTURE},
    "Control": {"control_image": PICTURE, "control_video": CLIP},
    "VideoToVideo": {"video": CLIP},
}
_LEFT_OUT = re.compile("before_encode|image_encoder|decode|prompt|text|duration|semantic")


def make(name):
    """`(pipe, call)`, as from a builder. The starting noise is drawn from the global generator."""
    cls, recipe = getattr(diffusers, name), recipe_of(name)
    arguments = dict(ARGUMENTS)
    for words, conditions in CONDITIONS.items():
        arguments |= conditions if re.search(words, name) else {}
    pipe, call = (_modular if issubclass(cls, ModularPipeline) else _classic)(cls, recipe, arguments)
    vars(pipe).update(recipe.attributes)
    pipe.register_to_config(**recipe.config)
    pipe.set_progress_bar_config(disable=True)
    return pipe, {name: value for name, value in (call | recipe.call).items() if value is not OMIT}


def _classic(cls, recipe, arguments):
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    wanted = [p for p in parameters if p.default is p.empty or p.name in ("transformer", "scheduler", *recipe.parts)]
    pipe = cls(**{p.name: _component(p.name, p.annotation, recipe) for p in wanted})
    return pipe, taken(cls.__call__, arguments)


def _modular(cls, recipe, arguments):
    """Without the blocks that need a large encoder, or decode."""
    whole = getattr(diffusers, cls.default_blocks_name)().sub_blocks
    kept = {name: block for name, block in whole.items() if recipe.blocks.get(name, not _LEFT_OUT.search(name))}
    pipe = cls(blocks=SequentialPipelineBlocks.from_blocks_dict(kept))
    specs = [spec for spec in pipe.blocks.expected_components if spec.default_creation_method == "from_pretrained"]
    components = {spec.name: _component(spec.name, spec.type_hint, recipe) for spec in specs}
    pipe.update_components(**{name: part for name, part in components.items() if part is not None})
    inputs = {given.name for given in pipe.blocks.inputs}
    return pipe, {name: value for name, value in arguments.items() if name in inputs} | {"output": "latents"}


def _component(name, annotation, recipe):
    given = recipe.parts.get(name, {})
    if not isinstance(given, dict):
        return given() if callable(given) else given
    config = dict(given)
    named = [word for word in re.findall(r"\w+", str(annotation)) if word[0].isupper()]
    kind = config.pop("kind", None) or next((word for word in named if word not in ("Optional", "Union")), "")
    if kind in cases.CASES:
        return cases.denoiser(kind, **taken(getattr(diffusers, kind).__init__, recipe.model) | config)
    if "scheduler" in name:
        return getattr(diffusers, kind)(**config)
    if "text_encoder" in name:
        return parts.text_encoder(**config)
    if "tokenizer" in name:
        return parts.tokenizer()
    if name == "guider":
        return diffusers.ClassifierFreeGuidance(3.0)
    if name == "controlnet":
        return parts.model(kind, 1, **taken(getattr(diffusers, kind).__init__, recipe.model) | config)
    if "vae" in name or kind in parts.CONFIGS or config:
        return parts.model(kind, **config)
    return None
