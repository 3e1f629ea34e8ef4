"""The denoiser classes that the installed diffusers has."""

import diffusers.models.transformers as package
from diffusers import ModelMixin

NOT_DENOISERS = {
    "DreamLiteTransformer2DModel",  # a layer of a UNet
    "Transformer2DModel",  # a layer of a UNet
    "TransformerTemporalModel",  # a layer of a UNet
    "MiniMaxMusic3RVQDepthDecoder",  # autoregressive
}

DENOISERS = {
    name: cls
    for name, cls in sorted(vars(package).items())
    if isinstance(cls, type) and issubclass(cls, ModelMixin) and name not in NOT_DENOISERS
}
