"""The bundled model: a small Wan expert pair that draws short clips from a prompt, on a CPU."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dbcache.demo.pipeline import WanDemoPipeline

__all__ = ["PRETRAINED", "PROMPTS", "load_pipeline"]

PRETRAINED = "google/ddpm-cifar10-32"  # a model that others trained, small enough for a CPU

PROMPTS = (
    "a red circle moving left on grass",
    "a yellow triangle moving up on water",
    "a blue square moving right on sand",
    "a white cross moving down on bricks",
    "a purple ring moving up on sand",
    "an orange square moving down on water",
    "a white ring moving right on grass",
    "a blue triangle moving left on bricks",
    "a red cross moving right on water",
    "a yellow circle moving up on bricks",
    "a purple triangle moving down on grass",
    "a red ring moving left on sand",
)


def load_pipeline() -> "WanDemoPipeline":
    """A new pipeline on the CPU in fp32: `load_pipeline()(PROMPTS[0]).frames[0]`."""
    from dbcache.demo.pipeline import WanDemoPipeline  # late, so that checking a prompt needs no torch

    return WanDemoPipeline.load()
