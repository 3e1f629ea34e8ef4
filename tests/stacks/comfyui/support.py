"""A denoiser that takes no time, behind ComfyUI's real guider and samplers."""

import torch

from dbcache.integrations.comfyui import NODE_CLASS_MAPPINGS
from subjects import comfyui, pretrained
from subjects.replica import ReplicaPipeline

REPLICA = ReplicaPipeline("milder").transformer
NOISE = REPLICA.noise(8).view(8, 1, 16, -1)


class Behind(Exception):
    """A result misses its target, but keeps to its floor."""


class Network(torch.nn.Module):
    """A context of ones is the prompt. A ControlNet's signal is added to v."""

    def forward(self, x, timestep, context, control=None, **_):
        rows = x.flatten(1)
        v = REPLICA(rows, timestep[0], prompted=context.flatten(1)[:, 0]).view(x.shape)
        return v if control is None else v + control["output"][0]


def flow_model():
    model = comfyui.around(Network(), comfyui.comfy.model_base.ModelType.FLOW)
    model.model.model_sampling.set_parameters(shift=3.0)
    return model


def with_node(model, speedup=2.5, node="DBCache", **more):
    node = NODE_CLASS_MAPPINGS[node]()
    return getattr(node, node.FUNCTION)(model=model, speedup=speedup, **more)[0]


def psnr(result, reference):
    return float(REPLICA.psnr(result.flatten(1), reference.flatten(1)).mean())


def picture_psnr(result, reference):
    return float(pretrained.psnr(result, reference).mean())


def prompt(value=1.0, **more):
    """For the replica."""
    return [torch.full((1, 1, 1), value), more]


def warnings(caplog):
    """Ours. ComfyUI has some of its own about models that tests leave behind."""
    return [each.getMessage() for each in caplog.records if each.name == "dbcache" and each.levelname == "WARNING"]
