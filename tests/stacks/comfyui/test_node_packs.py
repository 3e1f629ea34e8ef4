"""Other people's samplers, guiders and patches, on trained models."""

import functools
from itertools import pairwise

import pytest
import torch

from dbcache import demo
from subjects import comfyui, flux_model
from subjects import comfyui_packs as packs
from subjects.comfyui import calls_of, sample_custom, sigmas_of
from subjects.weights import noise
from tests.stacks.comfyui.support import NOISE, flow_model, picture_psnr, prompt, warnings, with_node

import comfy.hooks  # isort: skip (the subjects have put ComfyUI on the path)
import comfy.samplers
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_apg import APG
from comfy_extras.nodes_cfg import CFGZeroStar
from comfy_extras.nodes_context_windows import ContextWindowsManualNode
from comfy_extras.nodes_custom_sampler import CFGOverride, Guider_DualModel
from comfy_extras.nodes_differential_diffusion import DifferentialDiffusion
from comfy_extras.nodes_slg import SkipLayerGuidanceDiT, SkipLayerGuidanceDiTSimple

pytestmark = pytest.mark.stack
FLUX = comfyui.flux()
WAN = comfyui.wan("transformer_2")
PICTURES = noise(2, 1, 64, 48)
CLIP = noise(1, 3, 3, 32, 32)
WAN_CONDS = comfyui.conditioning(demo.PROMPTS[:1])
FLUX_CONDS = comfyui.flux_conditioning(flux_model.PROMPTS[:2])


def on_flux(model, steps, sampler="euler", cfg=3.0, sigmas=None, **more):
    sigmas = sigmas_of(model, steps) if sigmas is None else sigmas
    return sample_custom(model, PICTURES, sigmas, sampler, FLUX_CONDS, cfg, **more)


def on_wan(model, steps, cfg=3.0, start=CLIP, conds=WAN_CONDS, **more):
    return sample_custom(model, start, sigmas_of(model, steps), "euler", conds, cfg, **more).output


def check(run, model=FLUX, lead=2, unspent=1):
    """`run(model, steps)` makes half its calls under the node, and leads half the steps. Returns those calls."""
    with calls_of(model) as uncached:
        reference = run(model, 20)
    with calls_of(model) as calls:
        result = run(with_node(model, 2.0), 20)
    assert len(uncached) // 2 - unspent <= len(calls) <= len(uncached) / 2
    assert picture_psnr(result, reference) > picture_psnr(run(model, 10), reference) + lead
    return calls


def check_uncached(run, model, caplog, cause):
    assert torch.equal(run(with_node(model, 2.0)), run(model))
    (warning,) = warnings(caplog)
    assert "runs uncached, since" in warning and cause in warning


@pytest.mark.parametrize("share", [0.5, 0.8])
@pytest.mark.parametrize("cfg", [1.0, 3.0])
def test_the_denoised_output_of_a_sampler_that_ends_above_zero(share, cfg):
    def run(model, steps):
        return on_flux(model, steps, cfg=cfg, sigmas=sigmas_of(model, steps)[: int(share * steps) + 1]).previews[-1]

    check(run)


def test_previews_carry_no_payback():
    """What the sampler steps on does carry it."""
    model = with_node(FLUX, 2.0)
    stepped = []
    model.set_model_sampler_post_cfg_function(lambda given: stepped.append(given["denoised"]) or given["denoised"])
    with calls_of(FLUX) as calls:
        previews = on_flux(model, 20).previews
    reference = on_flux(FLUX, 20).previews
    timesteps = (1000 * sigmas_of(FLUX, 20)).round().tolist()
    computed = [timesteps.index(float(each[0].round())) for each in calls]
    paying = [step for step in computed if not torch.equal(previews[step], stepped[step])]
    shown, carried = ([picture_psnr(x0[step], reference[step]) for step in paying] for x0 in (previews, stepped))
    assert len(paying) > 4 and min(shown) > 50 and min(carried) < min(shown) - 5


@pytest.mark.parametrize("kind", ["hard", "soft", "differential", "clean for the model"])
def test_a_masks_kept_region_is_exact_in_the_output_and_in_every_preview(kind):
    source = on_flux(FLUX, 6).output.flip(0)
    mask = torch.ones_like(PICTURES)
    mask[:, :, :16] = 0
    mask[:, :, 16:32] = 0.6 if kind in ("soft", "differential") else 1
    model = DifferentialDiffusion.execute(FLUX)[0] if kind == "differential" else comfyui.flux()
    if kind == "clean for the model":  # as in LTX and Wan2.2 5B
        model.add_object_patch("scale_latent_inpaint", lambda latent_image, **_: latent_image)

    def run(model, steps):
        output, previews = on_flux(model, steps, latent=source, mask=mask)
        assert all(torch.equal(each[:, :, :16], source[:, :, :16]) for each in previews)
        torch.testing.assert_close(output[:, :, :16], source[:, :, :16])
        return output

    check(run, model)


def test_guidance_with_momentum():
    check(lambda model, steps: on_flux(APG.execute(model, 1.0, 5.0, -0.75)[0], steps).output, lead=8)


@pytest.mark.parametrize("sampler", ["euler_cfg_pp", "dpmpp_2m_cfg_pp", "res_multistep_cfg_pp"])
def test_samplers_that_read_the_unguided_output(sampler):
    check(lambda model, steps: on_flux(model, steps, sampler, cfg=2.0).output)


def test_guidance_functions_run_at_every_step():
    model = with_node(CFGZeroStar.execute(FLUX)[0], 2.0)
    seen = []
    model.set_model_sampler_post_cfg_function(lambda given: seen.append(given["sigma"][0]) or given["denoised"])
    with calls_of(FLUX) as calls:
        on_flux(model, 20)
    assert len(calls) == 10 and torch.equal(torch.stack(seen), sigmas_of(FLUX, 20)[:-1])


@pytest.mark.parametrize(("start", "end"), [(0.1, 1.0), (0.3, 0.7)])
@pytest.mark.parametrize("cfg", [1.0, 2.0])
def test_a_guidance_override_with_a_range(start, end, cfg, caplog):
    check(lambda model, steps: on_flux(CFGOverride.execute(model, 4.0, start, end)[0], steps, cfg=cfg).output)
    assert not warnings(caplog)


def test_guidance_that_sets_in_halfway_gets_closer_steps():
    check(lambda model, steps: on_wan(CFGOverride.execute(model, 4.0, 0.3, 1.0)[0], steps, cfg=1.0), WAN)


@pytest.mark.parametrize("node", [SkipLayerGuidanceDiT, SkipLayerGuidanceDiTSimple])
def test_skip_layer_guidance(node):
    settings = {"start_percent": 0.12, "end_percent": 0.52, "double_layers": "2"}
    settings |= {"scale": 1.0} if node is SkipLayerGuidanceDiT else {}
    check(lambda model, steps: on_wan(node.execute(model, **settings)[0], steps), WAN)


@pytest.mark.parametrize(
    ("guider", "sampler"),
    [
        (packs.PairGuider, packs.of_pairs()),
        (packs.DirectGuider, "euler"),
        (packs.SerialGuider, "heun"),
        (packs.BatchingGuider, "euler"),
        (lambda model: Guider_DualModel(model, FLUX.clone()), "euler"),
    ],
    ids=["two predictions", "past the wrappers", "a call for each cond", "its own batch", "two models"],
)
def test_guiders_of_any_shape(guider, sampler, caplog):
    def run(model, steps):
        return on_flux(model, steps, sampler, guider=guider).output

    check(run, lead=8)
    assert torch.equal(run(with_node(FLUX, 1.0), 4), run(FLUX, 4)) and not warnings(caplog)


def test_an_earlier_wrapper_may_pass_its_arguments_by_name():
    names = {
        "predict_noise": "x timestep model_options seed",
        "calc_cond_batch": "model conds x_in timestep model_options",
        "apply_model": "x t c_concat c_crossattn control transformer_options",
        "sampler_sample": "model_wrap sigmas extra_args callback noise latent_image denoise_mask disable_pbar",
    }

    def by_name(names, executor, *args, **kwargs):
        return executor(**dict(zip(names.split(), args, strict=True)), **kwargs)

    model = FLUX.clone()
    for seam in names:
        model.add_wrapper(seam, functools.partial(by_name, names[seam]))
    assert torch.equal(on_flux(with_node(model, 2.0), 12).output, on_flux(with_node(FLUX, 2.0), 12).output)


def test_a_sampler_that_makes_more_calls_in_its_first_steps():
    check(lambda model, steps: on_flux(model, steps, packs.multistep()).output, lead=8)


def test_a_further_call_in_the_last_step_computes():
    def run(model, steps):
        sigmas = sigmas_of(model, steps).clamp(min=0.003)
        return on_flux(model, steps, packs.runge_kutta(lambda step: 1 + (step in (0, 1, steps - 1))), sigmas=sigmas)[0]

    assert check(run)[-1].max() < 1000 * sigmas_of(FLUX, 20)[-2] - 1


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("euler", lambda sigma: 0.95 if 0.3 < sigma < 0.97 else 1),
        ("euler", lambda sigma: 1.02 if 0.3 < sigma < 0.95 else 1),
        ("dpmpp_2m", lambda sigma: 1 - max(0, 0.05 - abs(sigma - 0.72) / 4)),
        ("heun", lambda sigma: 0.97),
        ("dpm_2", lambda sigma: 0.95 if 0.3 < sigma < 0.97 else 1),
    ],
)
def test_a_sampler_that_tells_the_model_other_sigmas(name, factor, caplog):
    check(lambda model, steps: on_flux(model, steps, packs.misreporting(name, factor)).output, lead=8)
    assert not warnings(caplog)


def test_chained_samplers_of_which_one_stops_early_and_the_other_has_padded_sigmas(caplog):
    def run(model, steps):
        sigmas = sigmas_of(model, steps)
        switch = int(0.4 * steps)
        half = on_flux(model, steps, packs.runge_kutta(steps_to_run=switch)).output
        padded = torch.nn.functional.pad(sigmas, (1, 1))
        return sample_custom(
            model, 0 * PICTURES, padded, packs.runge_kutta(start=switch), FLUX_CONDS, 3.0, latent=half
        )[0]

    check(run, unspent=0)
    assert not warnings(caplog)


def test_a_stop_that_nothing_foretold_is_reported(caplog):
    with calls_of(FLUX) as calls:
        on_flux(with_node(FLUX, 2.0), 20, packs.runge_kutta(stop=5))
    assert 2.5 < len(calls) < 5
    assert "stopped after 5 of its 20 steps. Give it only the sigmas that it runs" in caplog.text


def with_range(model, start, end, shows_range=True):
    """A patch that scales x0 within a range. Also returns the sigmas at which it ran, and whether it acted."""
    sigma_start, sigma_end = map(model.model.model_sampling.percent_to_sigma, (start, end))
    limits = [sigma_start, sigma_end]
    acted = {}

    def shown(sigma):
        return sigma_end <= sigma <= sigma_start

    within = shown if shows_range else lambda sigma: limits[1] <= sigma <= limits[0]

    def patch(apply_model, call):
        sigma = float(call["timestep"][0])
        acted[sigma] = within(sigma)
        return apply_model(call["input"], call["timestep"], **call["c"]) * (1.1 if acted[sigma] else 1)

    model = model.clone()
    model.set_model_unet_function_wrapper(patch)
    return model, acted


@pytest.mark.parametrize(("start", "end"), [(0.3, 0.7), (0.22, 0.58), (0.45, 0.5)])
def test_a_patch_with_a_range_starts_and_ends_on_time(start, end, caplog):
    caplog.set_level("INFO", "dbcache")
    model, uncached = with_range(FLUX, start, end)
    on_flux(model, 20)
    changes = {after for before, after in pairwise(uncached) if uncached[before] != uncached[after]}
    model, cached = with_range(with_node(FLUX, 2.0), start, end)
    on_flux(model, 20)
    assert len(changes) == 2 and changes <= cached.keys() and len(cached) == 10 and "range" not in caplog.text
    check(lambda model, steps: on_flux(with_range(model, start, end)[0], steps).output)


def test_a_range_that_cannot_be_seen_or_afforded_is_reported(caplog):
    caplog.set_level("INFO", "dbcache")
    on_flux(with_range(with_node(FLUX, 2.0), 0.3, 0.7, shows_range=False)[0], 12)
    assert "cannot see whether with_range has a range of steps" in caplog.text
    on_flux(with_range(with_node(FLUX, computed_steps=2), 0.3, 0.7)[0], 12)
    assert "with_range started or ended at a skipped step" in caplog.text


def test_a_hooks_keyframes_act_on_time():
    name = "diffusion_model.blocks.3.ffn.2.weight"
    weight = WAN.model.state_dict()[name]

    def run(model, steps):
        hooks = comfy.hooks.create_hook_model_as_lora({name: weight * 0.5}, None, 1.0, 0.0)
        keyframes = comfy.hooks.HookKeyframeGroup()
        keyframes.add(comfy.hooks.HookKeyframe(0.0, 0.0, guarantee_steps=9 * steps // 20))
        keyframes.add(comfy.hooks.HookKeyframe(1.0, 0.1))
        hooks.set_keyframes_on_hooks(keyframes)
        strengths = {}
        model = model.clone()

        def note(executor, x, t, *args, **kwargs):
            strengths[sigmas_of(model, steps).tolist().index(float(t[0]))] = hooks.hooks[0].strength
            return executor(x, t, *args, **kwargs)

        model.add_wrapper("apply_model", note)
        result = on_wan(model, steps, conds=[comfy.hooks.set_hooks_for_conditioning(each, hooks) for each in WAN_CONDS])
        assert min(step for step, strength in strengths.items() if strength) == 9 * steps // 20
        return result

    check(run, WAN)


@pytest.mark.parametrize("schedule", ["standard_static", "standard_uniform"])
def test_context_windows(schedule):
    def run(model, steps):
        model = ContextWindowsManualNode.execute(
            model, 3, 1, schedule, 1, False, "pyramid", 2, False, "", False, "", False
        )
        return on_wan(model[0], steps, cfg=1.0, start=noise(1, 3, 5, 32, 32))

    with calls_of(WAN) as uncached:
        reference = run(WAN, 20)
    with calls_of(WAN) as calls:
        result = run(with_node(WAN, 2.0), 20)
    assert len(calls) == pytest.approx(len(uncached) / 2, rel=0.1) and len(uncached) >= 40
    assert picture_psnr(result, reference) > picture_psnr(run(WAN, 10), reference) + 2


def test_tiles_within_a_call():
    check(lambda model, steps: on_wan(packs.with_tiles(model), steps, cfg=1.0), WAN)


def test_the_compile_node_compiles_once_before_the_node_or_after():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def compiled(model):
        set_torch_compile_wrapper(model := model.clone(), backend)
        return model

    on_flux(compiled(FLUX), 2)
    count = len(graphs)
    expected = on_flux(with_node(FLUX, 2.0), 12).output
    for model in (with_node(compiled(FLUX), 2.0), compiled(with_node(FLUX, 2.0))):
        torch.testing.assert_close(on_flux(model, 12).output, expected)
    assert 0 < count == len(graphs)


def test_unsampling_runs_uncached(caplog):
    sigmas = sigmas_of(FLUX, 8).flip(0).clamp(1e-3, 0.9)
    check_uncached(lambda model: on_flux(model, 8, sigmas=sigmas).output, FLUX, caplog, "as in unsampling")


def test_a_sampler_that_tries_several_latents_at_one_sigma_runs_uncached(caplog):
    check_uncached(lambda model: on_flux(model, 8, packs.resampling()).output, FLUX, caplog, "several latents")


def test_a_sampler_that_makes_its_own_tiles_runs_uncached(caplog):
    def run(model):
        return sample_custom(model, CLIP, sigmas_of(model, 6), packs.tiling(), WAN_CONDS).output

    check_uncached(run, WAN, caplog, "on tiles")


def test_a_sampler_that_needs_gradients_runs_uncached(caplog):
    def sample_gradients(model, x, sigmas, extra_args, callback, disable):
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(model(x, sigmas[3:4].clone(), **extra_args).square().sum(), x)[0]

    def run(model):
        return sample_custom(model, NOISE[:1], sigmas_of(model, 8), comfy.samplers.KSAMPLER(sample_gradients), conds)[0]

    conds = [[prompt(1)], [prompt(0)]]
    check_uncached(run, flow_model(), caplog, "gradients")


def test_a_guider_that_passes_by_every_wrapper_is_reported(caplog):
    class Bare(comfy.samplers.CFGGuider):
        def predict_noise(self, x, timestep, model_options, seed=None):
            return super().predict_noise(x, timestep, {}, seed)

    check_uncached(lambda model: on_flux(model, 4, guider=Bare).output, FLUX, caplog, "none of its model calls")


def test_a_sampler_that_leaves_its_schedule_runs_uncached(caplog):
    sampler = packs.runge_kutta(told=lambda step: 0.5 if step else 1)
    check_uncached(lambda model: on_flux(model, 8, sampler).output, FLUX, caplog, "far from its schedule")


@pytest.mark.parametrize("seam", ["predict_noise", "calc_cond_batch", "apply_model", "diffusion_model"])
@pytest.mark.parametrize("comes_first", [True, False])
def test_another_cache_is_found_by_the_work_that_goes_missing(seam, comes_first, caplog):
    other = functools.partial(packs.with_reuse, seam=seam)
    node = functools.partial(with_node, speedup=1.2)
    both = node(other(WAN)) if comes_first else other(node(WAN))
    assert torch.equal(on_wan(both, 10, cfg=1.0), on_wan(other(WAN), 10, cfg=1.0))
    (warning,) = warnings(caplog)
    assert "another node skips the model's work too" in warning
