"""A floor that the nodes calibrate and keep, behind ComfyUI's own samplers."""

import pytest
import torch

from dbcache import Profile
from subjects.comfyui import calls_of, sample
from subjects.weights import noise
from tests.stacks.comfyui.support import NOISE, flow_model, warnings, with_node

import comfy.hooks  # isort: skip (the subjects have put ComfyUI on the path)
import comfy.weight_adapter  # isort: skip
import folder_paths  # isort: skip

FLOOR = 36
WEIGHT = "diffusion_model.layer.weight"
FRESH = 99  # a seed


class Decoder:
    """Gives pictures as ComfyUI's VAE does, with the colours last."""

    def decode(self, latent):
        return (latent / NOISE.std(0)).sigmoid().movedim(1, -1)


def start(seed):
    return noise(20 if seed == FRESH else 2, *NOISE.shape[1:], seed=seed) * NOISE.std(0)


def psnr(result, reference):
    return -10 * (Decoder().decode(result) - Decoder().decode(reference)).square().flatten(1).mean(1).log10()


def patched(model):
    assert model.add_patches({WEIGHT: (torch.ones(4, 4),)}, 0.8)
    return model, None


def hooked(model):
    hooks = comfy.hooks.create_hook_model_as_lora({WEIGHT: torch.ones(4, 4)}, None, 1.0, 0.0)
    return model, 2 * [comfy.hooks.set_hooks_for_conditioning([[torch.zeros(1, 1, 1), {}]], hooks)]


def bypassed(model):
    manager = comfy.weight_adapter.BypassInjectionManager()
    lora = comfy.weight_adapter.LoRAAdapter(set(), (torch.ones(4, 1), torch.ones(1, 4), None, None, None, None))
    manager.add_adapter(WEIGHT, lora)
    model.set_injections("bypass_lora", manager.create_injections(model.model))
    return model, None


def test_a_floor_is_calibrated_on_mixed_runs_and_any_other_run_is_uncached(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    model = flow_model()
    model.model.diffusion_model.layer = torch.nn.Linear(4, 4).requires_grad_(False)  # for a LoRA to name
    options = {"node": "DBCacheCalibrate", "name": "floor", "min_psnr": FLOOR}
    pytest.raises(ValueError, with_node, model, **options).match("Connect the vae")
    for seed in range(12):
        steps = (24, 32)[seed % 2]
        with calls_of(model) as calls:
            result = sample(with_node(model, **options, vae=Decoder()), start(seed), steps)
        assert len(calls) <= 4 * steps and torch.equal(result, sample(model, start(seed), steps))
    floor = Profile.load(tmp_path / "dbcache" / "floor.json").floor

    def run(model, steps, conds=None, **settings):
        cached = with_node(model, 4.0, profile="floor.json", **settings)
        with calls_of(model) as calls:
            return sample(cached, start(FRESH), steps, conds=conds), len(calls)

    result, calls = run(model, 29)
    assert calls == floor.computed_steps < 24 and floor.samples == 8 and not warnings(caplog)
    assert (psnr(result, sample(model, start(FRESH), 29)) >= FLOOR).float().mean() >= floor.share
    assert run(model, 48)[1] == 48 and "not 48" in warnings(caplog)[-1]
    assert run(model, 48, keep_floor=False)[1] == 12
    for with_lora in (patched, hooked, bypassed):
        caplog.clear()
        changed, conds = with_lora(model.clone())
        assert run(changed, 29, conds)[1] == 29 and "checked with no LoRA" in warnings(caplog)[-1]
    assert run(model, 29)[1] == floor.computed_steps
