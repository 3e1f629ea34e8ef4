"""`Omni(...)` with one rank, on the trained small models."""

import PIL.Image
import pytest
import torch

import dbcache
from dbcache import demo
from subjects import flux_model
from tests.stacks.vllm_omni.engine import BLOCKS, WAN_CALLS, noise, start

pytestmark = pytest.mark.stack

ALL_BLOCKS = BLOCKS * WAN_CALLS
OFF = {"enabled": False}
TAKE_OVER = {"DBCACHE_ENABLED": "true"}
IMAGE = PIL.Image.linear_gradient("L").convert("RGB")


@pytest.fixture(scope="module")
def uncached(checkpoint):
    with start(checkpoint("t2v")) as engine:
        return engine.wan()


def both_backends(model, run, **arguments):
    """The results of `run(engine)` under `--cache-backend cache_dit`, without DBCACHE_ENABLED and with it."""
    results = []
    for variables in ({}, TAKE_OVER):
        with start(model, variables, cache_backend="cache_dit", **arguments) as engine:
            results.append(run(engine))
    return results


def assert_same(theirs, ours, all_blocks, within=0.0):
    print(f"blocks: cache-dit {theirs.blocks}, dbcache {ours.blocks}, of {all_blocks}; {ours.error(theirs):.1e} apart")
    assert ours.blocks == theirs.blocks < [all_blocks]
    assert ours.error(theirs) <= within


def test_nothing_changes_unless_asked(checkpoint, uncached, lines):
    assert uncached.blocks == [ALL_BLOCKS]
    with start(checkpoint("t2v"), {"DBCACHE_ENABLED": "false"}, cache_backend="cache_dit") as engine:
        assert engine.wan(num_inference_steps=12).blocks < [BLOCKS * 24]
    assert set(lines) == {"dbcache steps aside, because its settings switch it off"}


def test_speedup_is_as_close_as_under_diffusers(checkpoint, uncached, lines):
    with start(checkpoint("t2v"), cache_backend="dbcache", cache_config='{"speedup": 3}') as engine:
        assert lines == ["dbcache takes cache-dit's place, with DBCacheConfig(speedup=3.0)"]  # none of the dummy run
        fast = engine.wan()
        euler = engine.wan(solver="euler")
        euler_uncached = engine.wan(OFF, solver="euler")
        assert torch.equal(engine.wan(OFF).latents, uncached.latents)
        assert torch.equal(engine.wan().latents, fast.latents)

    pipe = demo.load_pipeline()
    plain = pipe(demo.PROMPTS[0], latents=noise(), output_type="latent").frames
    dbcache.enable_cache(pipe, {"speedup": 3})
    error = float((pipe(demo.PROMPTS[0], latents=noise(), output_type="latent").frames - plain).norm() / plain.norm())

    print(f"{fast.blocks} blocks; UniPC {fast.error(uncached):.2%}, Euler {euler.error(euler_uncached):.2%}")
    print(f"under diffusers {error:.2%}; the uncached runs are {uncached.error(plain):.2%} apart")
    assert uncached.error(plain) < 0.05  # the same model, prompt and noise, on slightly other timesteps
    assert max(fast.blocks + euler.blocks) <= ALL_BLOCKS / 3
    assert max(fast.error(uncached), euler.error(euler_uncached)) < 1.25 * error
    assert len(lines) == 6 and f"{fast.blocks[0]} of {ALL_BLOCKS} blocks ran" in lines[1]
    assert not any("plain reuse" in line for line in lines)


def test_requests_have_settings_of_their_own(checkpoint, uncached):
    with start(checkpoint("t2v"), TAKE_OVER) as engine:
        mild, plain, paid_back = (engine.wan(each) for each in ({}, {"threshold": 0.24}, {"payback": True}))
        other_boundary = engine.wan({"speedup": 3}, boundary_ratio=0.5)
        assert engine.wan(num_inference_steps=1).blocks == [2 * BLOCKS]
        with pytest.raises(Exception, match="sped_up is not a setting"):
            engine.wan({"sped_up": 3})
    print(f"threshold rule {plain.error(uncached):.2%}, with payback {paid_back.error(uncached):.2%}")
    assert paid_back.blocks < [ALL_BLOCKS / 2] and paid_back.error(uncached) < plain.error(uncached) / 2
    assert mild.blocks == [ALL_BLOCKS / 2] and mild.error(uncached) < paid_back.error(uncached)
    assert other_boundary.blocks <= [ALL_BLOCKS / 3]


def test_calibration(checkpoint, uncached, tmp_path):
    profile = str(tmp_path / "profile.json")
    with start(checkpoint("t2v"), {"DBCACHE_CALIBRATE": profile}) as engine:
        assert torch.equal(engine.wan().latents, uncached.latents)
    with start(checkpoint("t2v"), {"DBCACHE_SPEEDUP": "3", "DBCACHE_PROFILE": profile}) as engine:
        profiled = engine.wan()
        unprofiled = engine.wan({"profile": None})
    print(f"with a profile {profiled.error(uncached):.2%}, without {unprofiled.error(uncached):.2%}")
    assert profiled.blocks <= [ALL_BLOCKS / 3]
    assert profiled.error(uncached) <= unprofiled.error(uncached) * 10 ** (0.3 / 20)  # at most 0.3 dB worse


@pytest.mark.parametrize(
    ("kind", "boundary_ratio", "cache_config"),
    [
        ("t2v", 0.875, {}),
        ("t2v", 0.7, {"scm_steps_mask_policy": "fast", "enable_taylorseer": True, "Bn_compute_blocks": 1}),
        ("i2v", 0.7, {"scm_steps_mask_policy": "medium", "scm_steps_policy": "static"}),
        ("ti2v", None, {"scm_steps_mask_policy": "medium"}),
    ],
)
def test_wan_equals_cache_dit(checkpoint, kind, boundary_ratio, cache_config, lines):
    """With no flow shift, since the stack then counts each expert's steps right."""

    def run(engine):
        image = None if kind == "t2v" else IMAGE
        return [engine.wan(image=image, num_inference_steps=steps, size=(16, 16)) for steps in (7, 40)]

    theirs, ours = both_backends(
        checkpoint(kind), run, cache_config=cache_config, boundary_ratio=boundary_ratio, flow_shift=1.0
    )
    rounding = 1e-5 if "enable_taylorseer" in cache_config else 0
    assert_same(theirs[1], ours[1], ALL_BLOCKS, rounding)
    assert ours[0].blocks == theirs[0].blocks and ours[0].error(theirs[0]) <= rounding  # too few steps for a preset
    always_run = 1 + cache_config.get("Bn_compute_blocks", 0)
    assert f"{(ALL_BLOCKS - ours[1].blocks[0]) // (BLOCKS - always_run)} of 80 calls skipped" in lines[-1]
    assert len(lines) == 3


def test_both_names_count_each_experts_steps_right_under_a_flow_shift(checkpoint):
    settings = {"scm_steps_mask_policy": "medium", "max_continuous_cached_steps": -1, "residual_diff_threshold": 0.6}
    results = []
    for backend in ("cache_dit", "dbcache"):
        with start(checkpoint("t2v"), TAKE_OVER, cache_backend=backend, cache_config=settings) as engine:
            results.append(engine.wan(size=(16, 16)))
    assert_same(*results, ALL_BLOCKS)


def flux_embeddings():
    with torch.no_grad():
        embeds, pooled, _ = flux_model.load_pipeline().encode_prompt(flux_model.PROMPTS[0], max_sequence_length=8)
    return {"prompt_embeds": embeds[0], "pooled_prompt_embeds": pooled[0]}


def test_flux_equals_cache_dit(checkpoint):
    def run(engine):
        return [engine.flux(flux_embeddings(), num_inference_steps=steps) for steps in (28, 20)]

    theirs, ours = both_backends(checkpoint("flux"), run, cache_config={"scm_steps_mask_policy": "fast"})
    assert_same(theirs[0], ours[0], 28 * BLOCKS)
    assert_same(theirs[1], ours[1], 20 * BLOCKS)  # where our own preset is another


def test_flux_speedup(checkpoint, lines):
    with start(checkpoint("flux"), {"DBCACHE_SPEEDUP": "3"}) as engine:
        fast = engine.flux(flux_embeddings())
        plain = engine.flux(flux_embeddings(), OFF)
        fewer_steps = engine.flux(flux_embeddings(), OFF, num_inference_steps=9)
    print(f"{fast.blocks} of {plain.blocks} blocks, {fast.error(plain):.2%}; 9 steps {fewer_steps.error(plain):.2%}")
    assert fast.blocks == fewer_steps.blocks and fast.error(plain) < fewer_steps.error(plain) / 2
    assert not any("plain reuse" in line for line in lines)


@pytest.mark.parametrize(
    "arguments",
    [
        {"enable_layerwise_offload": True, "stage_overrides": {"0": {"pin_cpu_memory": False}}},
        {"enforce_eager": False},
    ],
    ids=["layerwise offload", "regional compilation"],
)
def test_offloading_and_compilation_change_nothing(checkpoint, arguments):
    results = []
    requests = ({"threshold": 0.4}, {"speedup": 2})
    for given in ({}, arguments):
        with start(checkpoint("t2v"), TAKE_OVER, **given) as engine:
            results.append([engine.wan(settings, num_inference_steps=16, size=(16, 16)) for settings in requests])
    for plain, result in zip(*results, strict=True):
        assert result.blocks == plain.blocks < [32 * BLOCKS]
        assert result.error(plain) < 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cache_backend": "tea_cache"}, "cannot run with --cache-backend tea_cache"),
        ({"pipeline_parallel_size": 2}, "cannot run with pipeline parallelism"),
        ({"cache_config": {"force_refresh_step_hint": 3}}, "force_refresh_step_hint is 3"),
        ({"cache_config": {"fn": 20}}, "fn.*12"),
    ],
)
def test_refused_at_start_up(checkpoint, arguments, message):
    with pytest.raises(Exception, match=message), start(checkpoint("t2v"), TAKE_OVER, **arguments):
        pass


def test_a_loop_of_its_own_is_refused(checkpoint):
    with pytest.raises(Exception, match="adds fresh noise"), start(checkpoint("dmd"), TAKE_OVER):
        pass
