"""Wan2.2 T2V-A14B, cached, with its tokens split over the ranks by Ulysses.

On four GPUs, over NCCL:

    torchrun --nproc-per-node 4 examples/wan22_ulysses.py --prompt "A fox trots through fresh snow"

On the CPU, over gloo, with the bundled model:

    torchrun --nproc-per-node 2 examples/wan22_ulysses.py --bundled

The cache takes its settings from the environment, such as DBCACHE_SPEEDUP=3.
"""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, ContextParallelConfig, WanPipeline
from diffusers.hooks import apply_group_offloading
from diffusers.utils import export_to_gif

from dbcache import demo, enable_cache
from dbcache.bench import ulysses

FPS = 16
PROMPT = "A red fox trots through fresh snow at sunrise, its breath steaming in the cold air"
A14B = {"height": 720, "width": 1280, "num_frames": 81, "guidance_scale": 4.0, "guidance_scale_2": 3.0}


def main() -> None:
    args = parse_arguments()
    if args.bundled:
        dist.init_process_group("cpu:gloo")
        pipe = demo.load_pipeline()
        ulysses.shard(pipe, dist.get_world_size())  # enable_parallelism, with what diffusers needs on a CPU
    else:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl")  # diffusers exchanges the shards' sizes on the CPU
        pipe = load_checkpoint(args.model, device, args.offload)

    cache = enable_cache(pipe)  # on every rank

    saves = dist.get_rank() == 0
    pipe.set_progress_bar_config(disable=not saves)
    sizes = {name: value for name in ("height", "width", "num_frames") if (value := getattr(args, name))}
    output = pipe(
        args.prompt or (demo.PROMPTS[0] if args.bundled else PROMPT),
        num_inference_steps=args.steps,
        generator=torch.Generator().manual_seed(args.seed),  # the ranks share one sample, so one seed
        output_type="pil" if saves else "latent",  # the others need not decode
        **({} if args.bundled else A14B) | sizes,
    )
    if saves:
        save(output.frames[0], args.out)
        print(f"{cache.stats}\nsaved {args.out}")
    dist.destroy_process_group()


def load_checkpoint(model: str, device: torch.device, offload: str) -> WanPipeline:
    vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae", torch_dtype=torch.float32)
    vae.enable_tiling()
    pipe = WanPipeline.from_pretrained(model, vae=vae, torch_dtype=torch.bfloat16)
    experts = [expert for expert in (pipe.transformer, pipe.transformer_2) if expert is not None]
    for expert in experts:
        config = ContextParallelConfig(ulysses_degree=dist.get_world_size(), ulysses_anything=True)
        expert.enable_parallelism(config=config)

    # Ulysses splits no weights: each rank has two experts of 29 GB and a text encoder of 11 GB.
    if offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif offload == "block":
        for expert in experts:
            expert.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)
        apply_group_offloading(pipe.text_encoder, device, offload_type="leaf_level")
        vae.to(device)
    else:
        pipe.to(device)
    return pipe


def save(frames: list, path: Path) -> None:
    if path.suffix == ".gif":
        export_to_gif(frames, str(path), fps=FPS)
        return
    import imageio_ffmpeg

    writer = imageio_ffmpeg.write_frames(str(path), frames[0].size, fps=FPS, quality=8)
    writer.send(None)
    for frame in frames:
        writer.send(np.asarray(frame))
    writer.close()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="Wan-AI/Wan2.2-T2V-A14B-Diffusers", help="a Hub id or a folder")
    parser.add_argument("--bundled", action="store_true", help="the bundled model, on the CPU")
    parser.add_argument("--prompt")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    for size in ("--height", "--width", "--num-frames"):
        parser.add_argument(size, type=int)
    parser.add_argument(
        "--offload",
        choices=["model", "block", "none"],
        default="model",
        help="what is on the GPU at a time: one model (the default), one block, or everything",
    )
    parser.add_argument("--out", type=Path, help="an .mp4 or .gif file (default: wan22.mp4, or bundled.gif)")
    args = parser.parse_args()
    args.out = args.out or Path("bundled.gif" if args.bundled else "wan22.mp4")

    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        parser.error("start two or more ranks: torchrun --nproc-per-node 4 examples/wan22_ulysses.py")
    if args.out.suffix not in (".mp4", ".gif") or not args.out.parent.is_dir():
        parser.error(f"--out {args.out} must be an .mp4 or .gif file in a folder that exists")
    if args.out.suffix == ".mp4" and not find_spec("imageio_ffmpeg"):
        parser.error('an .mp4 needs the video extra: run `pip install ".[video]"` in the clone')
    if args.bundled:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        parser.error(f"each rank needs a GPU, and there are {torch.cuda.device_count()}: try --bundled")
    elif not find_spec("accelerate"):
        parser.error("loading and offloading the checkpoint need accelerate: run `pip install accelerate`")
    return args


if __name__ == "__main__":
    main()
