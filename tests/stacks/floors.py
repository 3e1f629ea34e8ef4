"""A floor that is calibrated in diffusers, as `dbcache calibrate` does it, for a stack to serve."""

import diffusers
import torch

import dbcache


def floor_from_diffusers(checkpoint, path, prompts, **call):
    """Saves the profile at `path`, and gives its floor."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(checkpoint)
    pipe.set_progress_bar_config(disable=True)
    requests = [call | {"prompt": prompts[seed], "generator": torch.Generator().manual_seed(seed)} for seed in range(4)]
    profile = dbcache.calibrate(pipe, requests, min_psnr=20)
    profile.save(path)
    return profile.floor
