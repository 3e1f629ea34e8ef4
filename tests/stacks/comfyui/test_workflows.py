"""What real workflows do to a model."""

import gc
import shutil
import weakref
from pathlib import Path

import pytest
import torch

from dbcache import Profile, demo
from dbcache.forecast.forecaster import History
from dbcache.integrations.comfyui import DBCache
from subjects import comfyui
from subjects import comfyui_packs as packs
from subjects.comfyui import calls_of, conditioning, sample, sample_custom, sigmas_of, two_samplers, wan
from subjects.weights import noise
from tests.stacks.comfyui.support import NOISE, flow_model, picture_psnr, prompt, psnr, warnings, with_node

import comfy.controlnet  # isort: skip (the subjects have put ComfyUI on the path)
import comfy.model_management
import comfy.nested_tensor
import folder_paths
from comfy_extras import nodes_easycache

pytestmark = pytest.mark.stack
CLIP = noise(1, 3, 3, 32, 32)


def lead(model, run, measure=psnr):
    """In dB over fewer steps, and the timesteps that computed."""
    reference = run(model, 30)
    with calls_of(model) as calls:
        result = run(with_node(model), 30)
    return measure(result, reference) - measure(run(model, 12), reference), [float(each.max()) for each in calls]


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
    assert len(calls) == 5 + 6 and picture_psnr(result, reference) > picture_psnr(fewer, reference) + 3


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

    assert lead(wan("transformer_2"), run, picture_psnr)[0] > 3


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
    assert torch.equal(before, after) and picture_psnr(before, reference) > picture_psnr(plain, reference) + 10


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
        assert lead(model, run, lambda ours, theirs, part=part: picture_psnr(ours[part], theirs[part]))[0] > 3
    uncached, cached, _ = previews[:3]
    assert len(cached) == 30 and all(
        picture_psnr(a.unbind()[0], b.unbind()[0]) > 25 for a, b in zip(cached, uncached, strict=True)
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
    gc.collect()
    assert not any(type(each) is History for each in gc.get_objects())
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
        assert len(calls) <= 4 * 24 and torch.equal(result, sample(model, start, 24, "dpmpp_2m"))
    assert DBCache.INPUT_TYPES()["optional"]["profile"][0] == ["none", "my model.json"]
    profile = Profile.load(tmp_path / "dbcache" / "my model.json")
    tuned, default = with_node(model, 3.0, profile="my model.json"), with_node(model, 3.0)
    errors = [
        (sample(each, NOISE, 24, "dpmpp_2m") - sample(model, NOISE, 24, "dpmpp_2m")).norm() for each in (tuned, default)
    ]
    assert profile.requests == 8 and errors[0] < errors[1] and not warnings(caplog)
    assert torch.equal(sample(tuned, NOISE, 24), sample(default, NOISE, 24)) and "another solver" in caplog.text
    embedded = [[prompt(0, guidance=9.0)], [prompt(0)]]
    assert torch.equal(*(sample(each, NOISE, 24, "dpmpp_2m", conds=embedded) for each in (tuned, default)))
    assert "(no scale given), while this request has no guidance branches (guidance)" in caplog.text
    pytest.raises(ValueError, with_node, wan("transformer"), profile="my model.json").match("made for a Network")
    for name in ("../escape", "/tmp/x", ""):
        pytest.raises(ValueError, with_node, model, 3.0, "DBCacheCalibrate", name=name).match("plain file name")


CONDS = [[prompt(1)], [prompt(0)]]


def test_a_run_lets_go_of_its_guider_at_once():
    """ComfyUI takes a model that only the garbage collector frees for a leak."""
    guiders = []

    def guider(model):
        guiders.append(weakref.ref(made := comfy.samplers.CFGGuider(model)))
        return made

    model = with_node(flow_model())
    gc.disable()
    try:
        sample_custom(model, NOISE, sigmas_of(model, 12), "euler", CONDS, 2.0, guider)
        assert guiders[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("sampler", "expected"), [("euler", 9), ("dpm_2", 17)])
def test_computed_steps_takes_the_place_of_the_speedup(sampler, expected):
    model = flow_model()
    with calls_of(model) as calls:
        sample(with_node(model, 1.0, computed_steps=9), NOISE, 30, sampler)
    assert len(calls) in (expected, expected + (sampler != "euler"))  # the last step has one call


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
    (tmp_path / "dbcache").mkdir()
    return tmp_path / "dbcache"


def calibrate(seed, sampler):
    """Also checks that the picture is the uncached one."""
    model = flow_model()
    start = noise(2, *NOISE.shape[1:], seed=seed) * NOISE.std(0)
    models = with_node(model, 2.0, "DBCacheCalibrate", name="new"), model
    assert torch.equal(*(sample_custom(each, start, sigmas_of(model, 16), sampler, CONDS).output for each in models))


@pytest.mark.parametrize("sampler", ["euler", "heun"])
def test_a_profile_of_the_last_release_still_steers(sampler, profiles, caplog):
    path = shutil.copy(Path(__file__).with_name(f"profile-v4-{sampler}.json"), profiles)
    (tuning,) = Profile.load(path).tunings
    model = flow_model()
    options = {"noise_seed": 0}  # that release took it for guidance
    function = comfy.samplers.ksampler(sampler).sampler_function

    def seeded(*args, noise_seed, **kwargs):
        return function(*args, **kwargs)

    seeded.__name__ = sampler

    def run(model):
        return sample_custom(model, NOISE, sigmas_of(model, 24), comfy.samplers.KSAMPLER(seeded, options), CONDS, 1.5)[
            0
        ]

    with calls_of(model) as calls, caplog.at_level("INFO", "dbcache"):
        tuned = run(with_node(model, 3.0, profile=Path(path).name))
    timesteps = (1000 * sigmas_of(model, 24)).round().tolist()
    computed = [timesteps.index(float(each.flatten()[0].round())) for each in calls]
    assert psnr(tuned, run(model)) > psnr(run(with_node(model, 3.0)), run(model)) + 4
    # Heun's second step shows that it has two calls, and that release planned anew from there too.
    assert computed == list(tuning.steps) if sampler == "euler" else "from step 2 the profile" in caplog.text


def test_calibration_adds_up_runs_whose_sampler_holds_the_seed(profiles, caplog):
    caplog.set_level("INFO", "dbcache")
    for seed in range(3):
        calibrate(seed, packs.runge_kutta(noise_seed=seed))
    assert "calibrated on 3 requests" in caplog.text and not warnings(caplog)


def test_a_profile_that_cannot_be_written_does_not_cost_the_picture(profiles, monkeypatch, caplog):
    def held_open(*_):
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", held_open)  # as on Windows
        calibrate(0, "euler")
    assert "could not be written (Access is denied)" in caplog.text and not list(profiles.iterdir())
    with caplog.at_level("INFO", "dbcache"):
        calibrate(1, "euler")
    assert "calibrated on 2 requests" in caplog.text and Profile.load(profiles / "new.json")


@pytest.mark.parametrize(
    ("sampler", "cause"), [("dpm_fast", "it chooses its own sigmas"), (packs.runge_kutta(stop=9), "did not run each")]
)
def test_a_run_that_cannot_calibrate_gives_its_picture_and_the_cause(sampler, cause, profiles, caplog):
    calibrate(0, sampler)
    (warning,) = warnings(caplog)
    assert "this run does not calibrate" in warning and cause in warning and not list(profiles.iterdir())
