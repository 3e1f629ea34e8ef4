"""Cache a model that is no diffusers class, in a loop that has no diffusers scheduler.

    python examples/own_loop.py

As in a serving stack, two experts share the schedule, and guidance takes a second call. The layers inside are those
of the bundled model, so that the result means something.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from dbcache import Cache, DBCacheConfig, enable_cache
from dbcache.demo import PROMPTS, load_pipeline

STEPS = 40
BOUNDARY = 0.875  # the second expert takes over below this noise level
GUIDANCE = 4.0


class Denoiser(nn.Module):
    """Stands for your own model: any nn.Module that calls a stack of blocks."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, x: Tensor, sigma: Tensor, text: Tensor) -> Tensor:
        return self.trunk(x, 1000 * sigma[None], text, return_dict=False)[0]


@torch.no_grad()
def sample(experts: list[Denoiser], cache: Cache, text: Tensor, no_text: Tensor) -> Tensor:
    x = torch.randn(1, 3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    even = torch.linspace(1, 0, STEPS + 1)
    sigmas = 5 * even / (1 + 4 * even)

    with cache.request(steps=STEPS):  # state lives for this block, also if it raises
        for step, (sigma, next_sigma) in enumerate(pairwise(sigmas)):
            cache.step(step)
            expert = experts[0] if sigma >= BOUNDARY else experts[1]
            guided, unguided = expert(x, sigma, text), expert(x, sigma, no_text)
            x = x + (next_sigma - sigma) * torch.lerp(unguided, guided, GUIDANCE)
    return x.clamp(-1, 1)


def main() -> None:
    pipe = load_pipeline()
    experts = [Denoiser(pipe.transformer), Denoiser(pipe.transformer_2)]
    text, no_text = pipe.encode_prompt(PROMPTS[0], max_sequence_length=8)

    cache = enable_cache(experts, DBCacheConfig(threshold=0.24), blocks="trunk.blocks")
    with cache.override(enabled=False):
        full = sample(experts, cache, text, no_text)
    cached = sample(experts, cache, text, no_text)

    print(cache.stats)
    print(f"PSNR against the full run: {10 * torch.log10(4 / (cached - full).square().mean()):.1f} dB")


if __name__ == "__main__":
    main()
