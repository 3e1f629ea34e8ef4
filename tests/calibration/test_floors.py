"""A floor is a promise: what it was checked on is served, and anything else runs uncached."""

import functools

import accelerate
import numpy as np
import peft
import pytest
import torch

from dbcache import Calibration, DBCacheConfig, Profile, calibrate, disable_cache, enable_cache
from dbcache.bench.metrics import psnr
from dbcache.integrations.service import Service
from subjects import builders
from subjects.weights import noise
from tests.calibration.support import call, generations, new_pipeline, shared_pipeline
from tests.support import Euler, Toy, sample, warnings

FLOOR = 38


@functools.cache
def floored():
    calls = [call(seed, 2, steps) for seed, steps in enumerate([12, 16, 20] * 2)]
    return calibrate(shared_pipeline(), calls, min_psnr=FLOOR, progress=False)


def served(pipe, request, **settings):
    cache = enable_cache(pipe, **settings)
    return pipe(**request)[0], cache.stats


def test_a_floor_is_a_number_of_computed_steps_that_holds_on_fresh_requests(pipe):
    floor = floored().floor
    held = []
    for steps in (15, 17):
        (result, stats), cost = generations(
            pipe, functools.partial(served, pipe, call(50, 6, steps), profile=floored()), 1
        )
        assert cost == floor.computed_steps < 12 and not stats.notes
        held += [each >= FLOOR for each in map(psnr, result, served(pipe, call(50, 6, steps), enabled=False)[0])]
    assert np.mean(held) >= floor.share
    assert f"all {floor.samples} unseen" in floored().finding and f"{int(100 * floor.share)}%" in floored().finding


def test_a_request_that_is_no_longer_than_the_floor_says_that_nothing_is_skipped(pipe):
    floor = floored().floor.model_copy(update={"computed_steps": 16})
    stats = served(pipe, call(1, 1, 16), profile=floored().model_copy(update={"floor": floor}))[1]
    assert stats.blocks_run == stats.blocks_total and stats.note_codes == ["few_steps"]


def test_a_floor_serves_every_request_that_it_was_calibrated_on(pipe):
    for rare in range(4):  # wherever it stands in the list
        calls = [call(seed, 1, 9 if seed == rare else 5) for seed in range(4)]
        floor = calibrate(pipe, calls, speedups=[1.5], min_psnr=5, progress=False).floor
        assert "steps from 5 to 10" in str(floor.range)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"num_inference_steps": 30}, "steps from"),
        ({"guidance_scale": 14.0}, "guidance from 3.15 to 3.85, not 14"),
        ({"height": 64}, "latent size from"),
        ({"true_cfg_scale": 3.0, "negative_prompt": ""}, "request has guidance in several branches"),
        ({"joint_attention_kwargs": {"scale": 0.5}}, "LoRA scale"),
    ],
)
def test_a_request_outside_the_range_runs_uncached_and_says_why_unless_the_floor_is_waived(pipe, change, said, caplog):
    result, stats = served(pipe, call(1, 1, 16) | change, profile=floored())
    assert stats.blocks_run == stats.blocks_total and stats.note_codes == ["outside_floor"]
    assert said in warnings(caplog)[0]
    assert {each.reason.value for each in stats.decisions if each.step} == {"outside the floor's range"}
    assert np.array_equal(result, served(pipe, call(1, 1, 16) | change, enabled=False)[0])
    waived = served(pipe, call(1, 1, 16) | change, profile=floored(), speedup=2)[1]
    assert 2 * waived.blocks_run == waived.blocks_total


def test_a_floor_as_a_setting(tmp_path):
    floored().save(path := tmp_path / "profile.json")
    config = DBCacheConfig(profile=path, audit=0.5)
    assert (config.speedup, config.computed_steps) == (None, floored().floor.computed_steps)
    assert config == DBCacheConfig.from_env(config.to_env()) == eval(config.to_python())
    assert config.floor == DBCacheConfig.model_validate(config.model_dump()).floor == floored().floor
    assert config.replace(speedup=2).floor is None and config.replace(min_steps=15).computed_steps == 15


def add_lora(pipe, seed, name):
    torch.manual_seed(seed)
    pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), name)


def test_a_lora_that_is_loaded_scaled_replaced_or_fused_runs_uncached():
    pipe = new_pipeline()

    def why_uncached(profile):
        stats = served(pipe, call(1, 1, 16), profile=profile)[1]
        assert (stats.blocks_run == stats.blocks_total) == (stats.note_codes == ["outside_floor"])
        return " ".join(stats.notes)

    add_lora(pipe, 0, "one")
    assert "checked with no LoRA" in why_uncached(floored())
    with_lora = calibrate(pipe, [call(0, 1, 16)], min_psnr=5, progress=False)
    assert not why_uncached(with_lora)
    pipe.transformer.set_adapters("one", 0.5)
    assert "another LoRA or LoRA scale" in why_uncached(with_lora)
    pipe.transformer.disable_adapters()
    assert not why_uncached(floored()) and "checked with a LoRA" in why_uncached(with_lora)
    add_lora(pipe, 1, "two")
    pipe.transformer.enable_adapters()
    assert "another LoRA" in why_uncached(with_lora)
    pipe.transformer.fuse_lora()
    pipe.transformer.unload_lora()
    assert "as when a LoRA is fused" in why_uncached(floored())


@pytest.mark.parametrize("change", ["bfloat16", "offloaded"])
def test_another_dtype_or_offloading_is_no_lora(change):
    pipe = new_pipeline()
    if change == "bfloat16":
        pipe.to(torch.bfloat16)
    else:
        accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    stats = served(pipe, call(1, 1, 16) | {"output_type": "latent"}, profile=floored())[1]
    assert stats.blocks_run < stats.blocks_total and not stats.notes


@pytest.mark.parametrize("images", [0, 1, 3])
def test_another_number_of_reference_images_counts_as_another_size(images):
    pipe, request = builders.flux2()
    request = {name: value for name, value in request.items() if name != "image"} | {"output_type": "latent"}

    def with_images(count):
        return request | ({"image": [builders.picture(64, seed) for seed in range(count)]} if count else {})

    profile = calibrate(pipe, [with_images(1)], progress=False)
    stats = served(pipe, with_images(images), speedup=2, profile=profile)[1]
    assert ("reference images" in " ".join(stats.notes)) == (images != 1)


def test_a_vae_that_was_fixed_gives_what_a_new_folder_gives(pipe, monkeypatch, tmp_path):
    work = functools.partial(calibrate, pipe, [call(seed, 1, 12) for seed in (30, 31)], progress=False)
    decode = pipe.vae.decode
    with monkeypatch.context() as patch:
        patch.setattr(pipe.vae, "decode", lambda *args, **kwargs: (decode(*args, **kwargs)[0] * torch.nan,))
        pytest.raises(ValueError, work, min_psnr=40).match("NaN or infinity in its pictures.*VAE")
        patch.setattr(pipe.vae, "decode", lambda *args, **kwargs: (decode(*args, **kwargs)[0] / 10,))
        pytest.raises(ValueError, work, min_psnr=99).match("no speedup held")
    after_the_fix = work(min_psnr=40)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert after_the_fix == work(min_psnr=40) and after_the_fix.floor.computed_steps > 3


def test_a_floor_of_ssim_promises_the_lowest_psnr_that_it_saw_and_named_speedups_limit_it(pipe):
    floor = calibrate(pipe, [call(seed, 1, 12) for seed in (40, 41)], speedups=[2, 1.5], min_ssim=0.9).floor
    profile_runs = [served(pipe, call(seed, 1, 12), computed_steps=6)[0] for seed in (40, 41)]
    uncached = [served(pipe, call(seed, 1, 12), enabled=False)[0] for seed in (40, 41)]
    assert floor.computed_steps == 6
    assert floor.promised_psnr == pytest.approx(min(map(psnr, uncached, profile_runs)), abs=0.06)


def own_loop(cache, model, seed, steps):
    scheduler = Euler()
    with cache.request(scheduler=scheduler):
        return sample(model, scheduler, steps, noise(1, 5, 8, seed=seed))


def test_an_own_loop_calibrates_a_floor_on_its_pictures_and_not_on_latents():
    model = Toy()
    cache = enable_cache(model)
    calibration = Calibration(cache, min_psnr=45)
    pytest.raises(ValueError, calibration.add, lambda: own_loop(cache, model, 0, 16)).match("checked on pictures")
    for seed in range(12):
        profile = calibration.add(functools.partial(own_loop, cache, model, seed, 16 + seed % 2 * 8), torch.sigmoid)
        assert (profile.floor is None) == (seed < 8)
    uncached = own_loop(enable_cache(model, enabled=False), model, 99, 20).sigmoid()
    cached = own_loop(enable_cache(model, profile=profile), model, 99, 20).sigmoid()
    assert 45 <= psnr(uncached, cached) < 100 and cache.stats.plan.count("1") == profile.floor.computed_steps


def test_a_server_calibrates_a_floor_from_its_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("DBCACHE_MIN_PSNR", "45")
    pytest.raises(ValueError, Service, print).match("needs DBCACHE_CALIBRATE")
    monkeypatch.setenv("DBCACHE_CALIBRATE", str(tmp_path / "profile.json"))
    model = Toy()
    cache = enable_cache(model)
    lines = []
    service = Service(lines.append)
    for seed in range(10):
        service.run(cache, functools.partial(own_loop, cache, model, seed, 16), pictures=torch.sigmoid)
    disable_cache(model)
    assert "after the 8th" in lines[0] and Profile.load(tmp_path / "profile.json").floor.samples == 2
    monkeypatch.setenv("DBCACHE_MIN_PSNR", "high")
    pytest.raises(ValueError, Service, print).match("DBCACHE_MIN_PSNR is 'high'")
