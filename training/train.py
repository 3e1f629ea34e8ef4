"""Train a small model on procedural scenes, for a given time, on a GPU or on the CPU.

python -m training.train wan dbcache/demo/weights --minutes 6
python -m training.train flux subjects/flux_model --minutes 6
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import mse_loss, pad

from dbcache.demo.vocabulary import TEXT_DIM, TEXT_LENGTH
from training.models import Flux, Wan
from training.optimizer import Optimizer
from training.scenes import Scenes

SHIFT = 2.5  # draws more noise levels from the high end, where samplers spend their steps
DROPPED_PROMPTS = 0.15  # for guidance
# File name, share of the time, and noise levels. Both overlap the pipeline's boundary of 0.875.
EXPERTS = [("high_noise", 0.1, (0.85, 1.0)), ("low_noise", 0.2, (0.0, 0.89))]


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device = device = torch.device(options.device)
        self.model = model = {"wan": Wan, "flux": Flux}[options.model]().to(device)
        self.scenes = Scenes(options.batch, model.frames, model.size, options.clutter).to(device)
        self.optimizer = Optimizer(model, device)
        self.span = torch.tensor([0.0, 1.0], device=device)
        self.loss = torch.zeros((), device=device)
        self.words = torch.eye(TEXT_DIM, device=device)
        self.words[0] = 0
        betas = torch.linspace(0.00085**0.5, 0.012**0.5, 1000, device=device) ** 2
        self.alphas_cumprod = (1 - betas).cumprod(0)

        # A short training leaves noise on the fast sinusoids, and the model then jumps between steps.
        half = model.sinusoid_weights().shape[1] // 2
        self.slow = (torch.arange(half, device=device) >= options.frozen * half).repeat(2)
        model.sinusoid_weights().data.mul_(self.slow)
        model.transformer.proj_out.weight.data.zero_()
        self.step = capture(self.learn) if device.type == "cuda" and not options.eager else self.learn

    def text(self, ids: Tensor) -> Tensor:
        keep = torch.rand(ids.shape, device=self.device) > self.options.dropped_words
        keep &= torch.rand(len(ids), 1, device=self.device) > DROPPED_PROMPTS
        if self.model.frames == 1:
            keep[:, 2].zero_()  # a still has no motion
        return self.words[pad(ids * keep, (0, TEXT_LENGTH - ids.shape[1]))]

    def add_noise(self, clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The model's input, its timesteps, and the prediction that it should make."""
        noise = torch.randn_like(clean)
        level = torch.rand(len(clean), *[1] * (clean.ndim - 1), device=self.device)
        if self.options.schedule == "ddpm":
            timesteps = (level * 1000).long().clamp(max=999)
            alpha, sigma = self.alphas_cumprod[timesteps].sqrt(), (1 - self.alphas_cumprod[timesteps]).sqrt()
            return alpha * clean + sigma * noise, timesteps.flatten(), alpha * noise - sigma * clean
        level = self.span[0] + (self.span[1] - self.span[0]) * level
        sigma = SHIFT * level / (1 + (SHIFT - 1) * level)
        return (1 - sigma) * clean + sigma * noise, 1000 * sigma.flatten(), noise - clean

    def learn(self) -> None:
        clips, ids = self.scenes()
        noisy, timesteps, target = self.add_noise(self.model.arrange(clips).contiguous())
        self.model.zero_grad()
        mixed = self.model.autocast and self.device.type == "cuda"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            prediction = self.model(noisy, timesteps, self.text(ids))
        loss = mse_loss(prediction.float(), target)
        loss.backward()
        self.model.sinusoid_weights().grad.mul_(self.slow)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.loss.lerp_(loss.detach(), 0.02)

    def run(self, name: str, share: float, sigmas: tuple[float, float], rates: tuple[float, float]) -> None:
        """Train for a share of the time, while the learning rate falls from one rate to the other."""
        self.span.copy_(torch.tensor([sigma / (SHIFT - (SHIFT - 1) * sigma) for sigma in sigmas]))
        start, steps = time.monotonic(), 0
        while (progress := (time.monotonic() - start) / (60 * self.options.minutes * share)) < 1:
            steps += 1
            self.optimizer.set_rate(min(1, steps / 50) * (rates[0] + (rates[1] - rates[0]) * progress))
            self.step()
            loss = self.loss.item()  # the sync keeps the clock in step with the GPU
            if steps % 200 == 0:
                print(f"{name}: {progress:.0%}, step {steps}, loss {loss:.4f}", flush=True)
        print(f"{name}: done after {steps} steps, loss {self.loss.item():.4f}", flush=True)

    def save(self, name: str) -> None:
        transformer = self.model.transformer
        weights = {key: value.half().cpu().contiguous() for key, value in transformer.state_dict().items()}
        config = {key: value for key, value in transformer.config.items() if not key.startswith("_")}
        save_file(weights, self.options.out / f"{name}.safetensors", {"config": json.dumps(config)})


def capture(step: Callable[[], None]) -> Callable[[], None]:
    """The step as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def parse_options() -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", choices=["wan", "flux"])
    add("out", type=Path, help="folder for the weights")
    add("--minutes", type=float, default=6 if gpu else 60)
    add("--batch", type=int, default=64 if gpu else 8)
    add("--device", default="cuda" if gpu else "cpu")
    add("--eager", action="store_true", help="don't use a CUDA graph")
    add("--single", action="store_true", help="one Wan model, not a pair of experts")
    add("--schedule", choices=["flow", "ddpm"], default="flow", help="ddpm: one model, v prediction")
    add("--frozen", type=float, default=0.5, help="share of the timestep sinusoids held at zero")
    add("--clutter", type=int, default=0, help="shapes that the prompt doesn't mention")
    add("--dropped-words", type=float, default=0.08, help="share of the words left out of prompts")
    add("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high" if options.device.startswith("cuda") else "highest")
    trainer = Trainer(options)
    if options.model == "flux" or options.single or options.schedule == "ddpm":
        trainer.run(options.model, 1, (0, 1), rates=(1, 0))
        trainer.save("transformer")
        return
    trainer.run("shared", 1 - sum(share for _, share, _ in EXPERTS), (0, 1), rates=(1, 0.3))
    shared = copy.deepcopy(trainer.model.state_dict())
    for name, share, sigmas in EXPERTS:
        trainer.model.load_state_dict(shared)
        trainer.run(name, share, sigmas, rates=(0.3, 0))
        trainer.save(name)


if __name__ == "__main__":
    main()
