"""The DiT pipelines that the installed diffusers has, and those among them that are not simply cached."""

import inspect
import re

import diffusers

from tests.adapters.zoo.census import DENOISERS

NOT_DIT = ("ModularPipeline", "StableDiffusionXLModularPipeline")


def _is_dit(name):
    """A modular pipeline's signature names no components."""
    if name.endswith("ModularPipeline"):
        return name not in NOT_DIT
    parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
    return "transformer" in parameters or any(word in DENOISERS for word in re.findall(r"\w+", str(parameters)))


def _named(value, names):
    return {f"{name}Pipeline": value for name in names.split()}


# Where a package is missing, diffusers exports a dummy that names no components.
PIPELINES = sorted(
    {"ConsisIDPipeline"} | {name for name in dir(diffusers) if name.endswith("Pipeline") and _is_dit(name)}
)

NOT_RUN = {
    **_named("they need torchvision, which the tests do not install", "Cosmos2_5_Transfer OmniGen"),
    **_named("it needs OpenCV and face-recognition models", "ConsisID"),
    **_named("it fails in diffusers itself, with no cache", "EasyAnimateControl"),
    **_named("they predict tokens, and denoise no latent", "Amused AmusedImg2Img AmusedInpaint VQDiffusion"),
    **_named("the threshold rule refuses its model", "RFD4Proteina"),
    **_named(
        "only the prior is a transformer, and it is not found by name. Pass `pipe.prior`, with its `scheduler=`",
        "KandinskyCombined KandinskyImg2ImgCombined KandinskyInpaintCombined KandinskyPrior KandinskyV22Combined "
        "KandinskyV22Img2ImgCombined KandinskyV22InpaintCombined KandinskyV22Prior KandinskyV22PriorEmb2Emb "
        "ShapE ShapEImg2Img StableUnCLIP UnCLIP",
    ),
}
RUN = [name for name in PIPELINES if name not in NOT_RUN]

# What the docs say, and words of the warning that the user gets.
COMPUTE_IN_FULL = _named(
    ("it has no scheduler, so it computes in full, with a warning", "nothing tells dbcache its steps"), "EchoModular"
)

# The rules under which the result on random weights is not close.
THRESHOLD, SPEEDUP = "the threshold rule", "`speedup=`"
SHORTFALLS = {
    **_named((THRESHOLD,), "Lumina"),
    **_named(
        (THRESHOLD, SPEEDUP),
        "ChromaInpaint HunyuanDiT HunyuanDiTControlNet HunyuanDiTPAG StableAudio WanAnimate2Modular",
    ),
    **_named(
        (SPEEDUP,),
        "AceStep Allegro LTX2DFRTemporalRefine LTXI2VLongMultiPrompt MiniMaxH3ImageModular PixArtAlpha "
        "PixArtSigma PixArtSigmaPAG SanaSprint SanaSprintImg2Img WanAnimate2DistilledModular",
    ),
}
