"""What real workflows do to a model."""

import gc

import pytest
import torch

from dbcache import Profile, demo
from dbcache.denoiser import CachedDenoiser
from dbcache.integrations.comfyui import DBCache
from subjects import comfyui
from subjects.comfyui import calls_of, conditioning, sample, two_samplers, wan
from subjects.pretrained import psnr as picture_psnr
from subjects.weights import noise
from tests.stacks.comfyui.support import NOISE, flow_model, psnr, with_node

import comfy.controlnet  # isort: skip (the subjects have put ComfyUI on the path)
import comfy.model_management
import comfy.nested_tensor
import folder_paths
from comfy_extras import nodes_easycache

pytestmark = pytest.mark.stack
CLIP = noise(1, 3, 3, 32, 32)


def prompt(value=1.0, **more):
    return [torch.full((1, 1, 1), value), more]


def lead(model, run, measure=psnr):
    """In dB over fewer steps, and the timesteps that computed."""
    reference = run(model, 30)
    with calls_of(model) as calls:
        result = run(with_node(model), 30)
    return measure(result, reference) - measure(run(model, 12), reference), [float(each.max()) for each in calls]


def mean_psnr(result, reference):
    return float(picture_psnr(result, reference).mean())


def test_the_bundled_weights_give_in_comfyuis_wan_what_they_give_in_diffusers():
    ((text, _),), timestep = conditioning(demo.PROMPTS[:1])[0], torch.tensor([900.0])
    with torch.no_grad():
        theirs = comfyui.bundled().transformer(CLIP, timestep, text)[0]
        torch.testing.assert_close(
            wan("transformer").model.diffusion_model(CLIP, timestep, text), theirs, atol=1e-3, rtol=0
        )


def test_two_samplers_in_a_row_with_a_part_of_the_sigmas_each():
    experts = [wan("transformer"), wan("transformer_2")]
    reference, fewer = (two_samplers(experts, demo.PROMPTS[:2], 0, steps) for steps in (30, 12))
    with calls_of(*experts) as calls:
        result = two_samplers(list(map(with_node, experts)), demo.PROMPTS[:2], 0, 30)
    assert len(calls) == 5 + 6 and mean_psnr(result, reference) > mean_psnr(fewer, reference) + 3


def test_denoise_below_one():
    source = sample(model := flow_model(), NOISE.flip(0), 10)
    gain, calls = lead(model, lambda model, steps: sample(model, NOISE, steps, latent=source, denoise=0.6))
    assert gain > 3 and len(calls) == 12 and calls[0] < 900


@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_a_mask_keeps_what_it_keeps_without_the_node(sampler):
    source, mask = sample(model := flow_model(), NOISE.flip(0), 10), torch.ones(1, 1, *NOISE.shape[2:])
    mask[:, :, 8:] = 0

    def run(model, steps):
        result = sample(model, NOISE, steps, sampler, latent=source, noise_mask=mask)
        torch.testing.assert_close(result[:, :, 8:], source[:, :, 8:])
        return result

    assert lead(model, run)[0] > 3


def test_conds_with_a_range_of_steps_compute_where_they_change():
    conds = [[prompt(1, end_percent=0.52), prompt(0, start_percent=0.52)], [prompt(0)]]
    gain, calls = lead(flow_model(), lambda model, steps: sample(model, NOISE, steps, conds=conds))
    assert gain > 0 and len(calls) == 12 and min(abs(each - 724) for each in calls) < 1  # step 16


def test_conds_with_areas():
    (first, negative), (second, _) = conditioning(demo.PROMPTS[:1]), conditioning(demo.PROMPTS[1:2])
    conds = [[*first, [second[0][0], {"area": (3, 32, 16, 0, 0, 16)}]], negative]

    def run(model, steps):
        return sample(model, CLIP, steps, conds=conds, cfg=2.0, denoise=0.55)

    assert lead(wan("transformer_2"), run, mean_psnr)[0] > 3


class Push(torch.nn.Module):
    dtype, calls = torch.float32, 0

    def forward(self, x, hint, **_):
        Push.calls += 1
        return {"output": [0.2 * hint]}


def test_a_controlnet_with_a_start_and_an_end_is_skipped_too_and_computes_at_both():
    control = comfy.controlnet.ControlNet(Push(), compression_ratio=1, load_device=torch.device("cpu"))
    control.set_cond_hint(NOISE[:1].flip(-1), timestep_percent_range=(0.32, 0.68))
    conds = [[prompt(1, control=control)], [prompt(0)]]
    gain, calls = lead(model := flow_model(), lambda model, steps: sample(model, NOISE, steps, conds=conds))
    assert gain > 0 and len(calls) == 12
    assert all(min(abs(each - due) for each in calls) < 1 for due in (857, 562.5))  # steps 10 and 21
    Push.calls = 0
    sample(with_node(model), NOISE, 30, conds=conds)
    assert 0 < Push.calls < 6


def test_a_lora_before_or_after_the_node():
    model, conds = wan("transformer_2"), conditioning(demo.PROMPTS[:1])
    name = "diffusion_model.blocks.3.ffn.2"
    weights = {f"{name}.lora_up.weight": 0.2 * noise(96, 2), f"{name}.lora_down.weight": 0.2 * noise(2, 256, seed=1)}

    def with_lora(model):
        (model := model.clone()).add_patches(comfy.lora.load_lora(weights, {name: f"{name}.weight"}))
        return model

    models = model, with_lora(model), with_node(with_lora(model)), with_lora(with_node(model))
    plain, reference, before, after = (sample(each, CLIP, 20, conds=conds, denoise=0.55) for each in models)
    assert torch.equal(before, after) and mean_psnr(before, reference) > mean_psnr(plain, reference) + 10


class WithAudio(torch.nn.Module):
    def forward(self, x, timestep, **_):
        return [torch.sin(each + timestep[0] / 500) for each in x]


def test_video_with_audio_and_a_preview_at_every_step():
    model = comfyui.around(WithAudio(), comfy.model_base.ModelType.FLOW)
    model.add_object_patch(
        "extra_conds", lambda **given: {"latent_shapes": comfy.conds.CONDConstant(given["latent_shapes"])}
    )
    start, previews = comfy.nested_tensor.NestedTensor([CLIP, noise(1, 3, 7, 5, seed=1)]), []

    def run(model, steps):
        previews.append([])
        return sample(
            model, start, steps, latent=start * 0, callback=lambda _, x0, *__: previews[-1].append(x0)
        ).unbind()

    for part in range(2):
        assert lead(model, run, lambda ours, theirs, part=part: mean_psnr(ours[part], theirs[part]))[0] > 3
    uncached, cached, _ = previews[:3]
    assert len(cached) == 30 and all(
        mean_psnr(a.unbind()[0], b.unbind()[0]) > 25 for a, b in zip(cached, uncached, strict=True)
    )


def held_tensors():
    gc.collect()
    return sum(isinstance(each, torch.Tensor) and each.numel() == NOISE.numel() for each in gc.get_objects())


def test_an_interrupted_run_leaves_nothing_and_one_model_feeds_two_samplers():
    model = with_node(plain := flow_model())
    bypassed, expected = sample(flow_model(), NOISE, 20), sample(model, NOISE, 20)
    before = held_tensors()

    def interrupt(step, *_):
        if step == 9:
            raise comfy.model_management.InterruptProcessingException

    with pytest.raises(comfy.model_management.InterruptProcessingException) as kept:
        sample(model, -NOISE, 20, callback=interrupt)
    assert all(each._forecaster is None for each in gc.get_objects() if type(each) is CachedDenoiser)
    del kept
    sample(model, -NOISE, 14, "heun")
    assert held_tensors() == before
    assert torch.equal(sample(model, NOISE, 20), expected) and torch.equal(sample(plain, NOISE, 20), bypassed)


def test_sigmas_that_rise_run_uncached(caplog):
    model, sigmas = flow_model(), torch.linspace(0.1, 0.9, 9)
    assert torch.equal(sample(with_node(model), NOISE, 8, sigmas=sigmas), sample(model, NOISE, 8, sigmas=sigmas))
    assert "euler runs uncached" in caplog.text


@pytest.mark.parametrize("other", [nodes_easycache.EasyCacheNode, nodes_easycache.LazyCacheNode])
def test_another_cache_node_is_an_error_before_any_call(other):
    def with_other(model):
        return other.execute(model, 0.2, 0.15, 0.95, False)[0]

    model = flow_model()
    pytest.raises(ValueError, with_node, with_other(model)).match("another cache node .(easy|lazy)cache")
    pytest.raises(ValueError, with_node, with_node(model)).match("another cache node .dbcache")
    with calls_of(model) as calls:
        pytest.raises(ValueError, sample, with_other(with_node(model)), NOISE, 9).match("another cache node")
    assert not calls


def test_the_second_node_makes_a_profile_that_the_first_uses(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    model = flow_model()
    for seed in range(8):
        calibrating = with_node(model, 3.0, "DBCacheCalibrate", name="my model")  # ComfyUI may run the node anew
        start = noise(4, *NOISE.shape[1:], seed=seed) * NOISE.std(0)
        with calls_of(model) as calls:
            result = sample(calibrating, start, 24, "dpmpp_2m")
        assert len(calls) <= 5 * 24 and torch.equal(result, sample(model, start, 24, "dpmpp_2m"))
    assert DBCache.INPUT_TYPES()["optional"]["profile"][0] == ["none", "my model.json"]
    (tuning,) = Profile.load(tmp_path / "dbcache" / "my model.json").tunings
    tuned, default = with_node(model, 3.0, profile="my model.json"), with_node(model, 3.0)
    errors = [
        (sample(each, NOISE, 24, "dpmpp_2m") - sample(model, NOISE, 24, "dpmpp_2m")).norm() for each in (tuned, default)
    ]
    assert tuning.samples == 16 and errors[0] < errors[1] and not caplog.text
    assert torch.equal(sample(tuned, NOISE, 24), sample(default, NOISE, 24)) and "another solver" in caplog.text
    sample(tuned, NOISE, 24, "dpmpp_2m", conds=[[prompt(0, guidance=9.0)], [prompt(0)]])
    assert "guidance 9" in caplog.text
    pytest.raises(ValueError, with_node, wan("transformer"), profile="my model.json").match("made for a Network")
    for name in ("../escape", "/tmp/x", ""):
        pytest.raises(ValueError, with_node, model, 3.0, "DBCacheCalibrate", name=name).match("plain file name")
