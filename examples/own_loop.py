"""Cache a sampler of your own, which has sigmas but no diffusers scheduler.

    python examples/own_loop.py

As in Wan2.2, two experts share the schedule, and guidance takes a second call. They are those of the bundled model,
so that the result means something.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from dbcache import cached_denoiser
from dbcache.demo import PROMPTS, load_pipeline

STEPS = 40
BOUNDARY = 0.875  # the second expert takes over below this noise level
GUIDANCE = 4.0


def sample_euler(model: Callable[[Tensor, Tensor], Tensor], x: Tensor, sigmas: Tensor) -> Tensor:
    """Stands for your own sampler. It knows nothing of the cache."""
    for sigma, next_sigma in pairwise(sigmas):
        x = x + (next_sigma - sigma) * (x - model(x, sigma)) / sigma
    return x.clamp(-1, 1)


@torch.no_grad()
def main() -> None:
    pipe = load_pipeline()
    texts = pipe.encode_prompt(PROMPTS[0], max_sequence_length=8)

    def denoise(x: Tensor, sigma: Tensor) -> Tensor:
        """The guided x0, where x = (1 - sigma) x0 + sigma noise."""
        expert = pipe.transformer if sigma >= BOUNDARY else pipe.transformer_2
        guided, unguided = (expert(x, 1000 * sigma[None], text, return_dict=False)[0] for text in texts)
        return x - sigma * torch.lerp(unguided, guided, GUIDANCE)

    noise = torch.randn(1, 3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    even = torch.linspace(1, 0, STEPS + 1)
    sigmas = 5 * even / (1 + 4 * even)

    cached = cached_denoiser(denoise, sigmas, speedup=3, flow=True, boundary=BOUNDARY)  # a new one for each run
    error = sample_euler(cached, noise, sigmas) - sample_euler(denoise, noise, sigmas)

    print(cached.stats)
    print(f"PSNR against the full run: {10 * torch.log10(4 / error.square().mean()):.1f} dB")


if __name__ == "__main__":
    main()
