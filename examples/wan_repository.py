"""Speed up Wan2.2's own repository, with no change to its code.

Copy this file into a checkout of github.com/Wan-Video/Wan2.2, and run it there:

    python wan_repository.py --checkpoint Wan2.2-T2V-A14B --prompt "Two cats box on a stage" --speedup 2

Wan's loop keeps its scheduler to itself, so dbcache counts the calls and reads the schedule from the timesteps.
"""

import argparse
from typing import Any

from dbcache import Cache, enable_cache


def speed_up(pipeline: Any, steps: int, speedup: float) -> Cache:
    """For a `wan.WanT2V` or `wan.WanI2V`. Call it again whenever the number of steps changes."""
    return enable_cache(
        [pipeline.high_noise_model, pipeline.low_noise_model],
        speedup=speedup,
        steps=steps,
        calls_per_step=2,  # with the prompt, and with the negative prompt
        boundary=pipeline.boundary,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", required=True, help="the folder of Wan2.2-T2V-A14B")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--speedup", type=float, default=2)
    parser.add_argument("--out", default="wan.mp4")
    options = parser.parse_args()

    import wan
    from wan.utils.utils import save_video

    config = wan.configs.WAN_CONFIGS["t2v-A14B"]
    pipeline = wan.WanT2V(config, options.checkpoint, convert_model_dtype=True)
    cache = speed_up(pipeline, config.sample_steps, options.speedup)
    video = pipeline.generate(
        options.prompt,
        sampling_steps=config.sample_steps,
        shift=config.sample_shift,
        guide_scale=config.sample_guide_scale,
    )
    print(cache.stats)
    save_video(video[None], options.out, fps=config.sample_fps, nrow=1)


if __name__ == "__main__":
    main()
