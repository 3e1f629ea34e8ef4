"""A small FLUX that draws a shape on a backdrop, so that no result rests on the bundled model alone."""

from pathlib import Path

from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

from dbcache import demo
from dbcache.demo.parts import PixelVAE, WordEncoder, WordTokenizer, load_transformer, with_defaults
from dbcache.demo.vocabulary import TEXT_LENGTH, VOCABULARY

WEIGHTS = Path(__file__).parent / "transformer.safetensors"


def still(prompt: str) -> str:
    """A prompt of the bundled model, without its motion."""
    return f"{prompt.split(' moving ', maxsplit=1)[0]} on {prompt.split()[-1]}"


PROMPTS = tuple(map(still, demo.PROMPTS))


class FluxDemoPipeline(FluxPipeline):
    """cache-dit picks its adapter by the start of this name."""

    __call__ = with_defaults(FluxPipeline.__call__, height=32, width=32, max_sequence_length=TEXT_LENGTH)


def load_pipeline() -> FluxDemoPipeline:
    """A new pipeline on the CPU in fp32. For guidance, pass `true_cfg_scale=3, negative_prompt=""`."""
    tokenizer = WordTokenizer({name: words for name, words in VOCABULARY.items() if name != "motions"})
    return FluxDemoPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=PixelVAE(fold=2, block_out_channels=[3, 12], scaling_factor=1.0, shift_factor=0.0).eval(),
        text_encoder=WordEncoder().eval(),
        tokenizer=tokenizer,
        text_encoder_2=WordEncoder().eval(),
        tokenizer_2=tokenizer,
        transformer=load_transformer(FluxTransformer2DModel, WEIGHTS),
    )
