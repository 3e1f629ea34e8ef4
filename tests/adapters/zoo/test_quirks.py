"""The ways of calling a model in which a cache could be silently wrong."""

import functools
import importlib

import pytest
import torch

from dbcache import DBCacheConfig, enable_cache
from dbcache.adapters.quirks import QUIRKS
from subjects.cases import BLOCKS, FRAMES_FIRST, HEAD, HEADS, TEXT, WIDTH
from subjects.weights import noise
from tests.adapters.zoo.subject import SKIP, Subject, assert_close, assert_equal, by_the_rule, loop, trace
from tests.support import Toy, blocks_run

SAME = SKIP.replace(threshold=1e-3)


def signals(count, tokens=8, width=WIDTH):
    return [noise(1, tokens, width, seed=20 + index) for index in range(count)]


DOUBLE = {"controlnet_block_samples": signals(3)}
BOTH = DOUBLE | {"controlnet_single_block_samples": signals(3)}
FACE = {"is_train_face": True, "cross_attn_dim_head": 4, "cross_attn_num_heads": 2, "LFE_depth": 1}
FACE |= {"LFE_id_dim": 8, "LFE_vit_dim": 8, "LFE_dim_head": 4, "LFE_num_heads": 2, "LFE_num_scale": 1}
SIDE_WORK = {
    "FLUX ControlNet": ("FluxTransformer2DModel", {}, BOTH),
    "Chroma ControlNet, added in place": ("ChromaTransformer2DModel", {}, BOTH),
    "Qwen ControlNet": ("QwenImageTransformer2DModel", {}, DOUBLE),
    "Sana ControlNet": ("SanaTransformer2DModel", {}, DOUBLE),
    "SD3 ControlNet": ("SD3Transformer2DModel", {}, {"block_controlnet_hidden_states": signals(3)}),
    "Z-Image ControlNet": (
        "ZImageTransformer2DModel",
        {},
        {"controlnet_block_samples": dict(zip((0, 2, 5), signals(3, 64), strict=True))},
    ),
    "Cosmos ControlNet": (
        "CosmosTransformer3DModel",
        {"controlnet_block_every_n": 2},
        {"block_controlnet_hidden_states": signals(3)},
    ),
    "ConsisID's face": (
        "ConsisIDTransformer3DModel",
        FACE | {"LFE_output_dim": 21},
        {"id_cond": noise(1, 8), "id_vit_hidden": [noise(1, 3, 8)]},
    ),
    "SD3 without middle layers": ("SD3Transformer2DModel", {}, {"skip_layers": [2, 3]}),
    "Latte without its temporal blocks": ("LatteTransformer3DModel", {}, {"enable_temporal_attentions": False}),
}


@pytest.mark.parametrize("case", SIDE_WORK.values(), ids=SIDE_WORK)
def test_work_between_blocks_is_applied_once(case):
    name, config, inputs = case
    subject = Subject(name, config, **inputs)
    outputs, counts, _ = loop(subject.model, SKIP, [subject.old, subject.old, subject.new])
    assert counts[1:] == [1, 1]
    assert_close(outputs[1:], [subject.old(), by_the_rule(subject.model, subject.old, subject.new)])


@pytest.mark.parametrize("name", [name for name, quirk in QUIRKS.items() if quirk.between])
def test_layers_between_skipped_blocks_do_not_run(name):
    subject = Subject(name)
    layers = list(getattr(subject.model, QUIRKS[name].between))
    with blocks_run(None, layers) as ran:
        loop(subject.model, SKIP, [subject.old, subject.new])
    outside_the_span = [layers[0], layers[-1]] if len(layers) == BLOCKS else [layers[0]]
    assert ran == layers + outside_the_span


@pytest.mark.parametrize(
    "name", ["FluxTransformer2DModel", "SD3Transformer2DModel", "CogView4Transformer2DModel", "WanTransformer3DModel"]
)
def test_as_many_words_as_image_tokens(name):
    """Shapes no longer tell the streams apart, whichever of them the block returns first."""
    ids = {"txt_ids": torch.zeros(8, 3)} if name.startswith("Flux") else {}
    subject = Subject(name, encoder_hidden_states=noise(1, 8, TEXT), **ids)
    outputs, _, stats = loop(subject.model, SKIP, [subject.old, subject.new])

    (old_into, old_out_of), (new_into, new_out_of) = (trace(subject.model, c) for c in (subject.old, subject.new))
    image = -1 if name.startswith(("Flux", "SD3")) else 0
    then, now = old_out_of[0][image] - old_into[0][0], new_out_of[0][image] - new_into[0][0]
    assert stats.decisions[1].difference == pytest.approx(float((now - then).abs().sum() / then.abs().sum()), 1e-3)
    assert_close(outputs[1], by_the_rule(subject.model, subject.old, subject.new))


def test_a_probe_that_reaches_past_a_change_of_streams_is_still_a_residual():
    subject = Subject("Flux2Transformer2DModel")
    outputs, counts, stats = loop(subject.model, SKIP.replace(fn=5), [subject.old, subject.new])
    then, now = (
        out_of[4][0] - into[3][0] for into, out_of in (trace(subject.model, c) for c in (subject.old, subject.new))
    )
    assert counts == [6, 5]
    assert stats.decisions[1].difference == pytest.approx(float((now - then).abs().sum() / then.abs().sum()), 1e-3)
    assert_close(outputs[1], by_the_rule(subject.model, subject.old, subject.new, fn=5))


def test_a_decoder_at_the_end_of_the_list_starts_from_the_new_latent():
    subject = Subject("MotifVideoTransformer3DModel", {"num_decoder_layers": 2})
    outputs, counts, _ = loop(subject.model, SKIP, [subject.old, subject.old, subject.new])
    assert counts == [6, 1, 1]
    assert_close(outputs[1], subject.old())
    assert_close(outputs[2], by_the_rule(subject.model, subject.old, subject.new, fn=0))


@pytest.mark.parametrize(("left_out", "skips"), [([1], True), ([5], True), ([1, 5], True), ([0], False)])
def test_layers_left_out_at_the_edges(left_out, skips):
    """Without its probe a call has nothing to go by, and computes."""
    subject = Subject("SD3Transformer2DModel", skip_layers=left_out)
    outputs, counts, _ = loop(subject.model, SAME, [subject.old] * 3)
    size = BLOCKS - len(left_out)
    assert counts == ([size, 1, 1] if skips else [size] * 3)
    assert_close(outputs, [subject.old()] * 3)


def test_other_layers_left_out_than_in_the_last_step():
    subject = Subject("SD3Transformer2DModel")
    calls = [functools.partial(subject.old, skip_layers=[layer]) for layer in (2, 3)]
    outputs, counts, _ = loop(subject.model, SKIP, calls)
    assert counts == [5, 5]
    assert_equal(outputs, [call() for call in calls])


@pytest.mark.parametrize(("fn", "bn"), [(2, 2), (3, 3), (5, 1), (6, 0)])
def test_long_skips_read_real_outputs(fn, bn):
    subject = Subject("HunyuanDiT2DModel")
    outputs, counts, _ = loop(subject.model, SKIP.replace(fn=fn, bn=bn), [subject.old, subject.new])
    assert counts == [8, fn + bn]
    assert_close(outputs[1], by_the_rule(subject.model, subject.old, subject.new, fn, bn))


def test_long_skips_from_skipped_blocks_are_refused():
    with pytest.raises(ValueError, match=r"bn=2 is above fn=1.*HunyuanDiT2DModel"):
        enable_cache(Subject("HunyuanDiT2DModel").model, DBCacheConfig(fn=1, bn=2))


def test_a_model_that_runs_its_blocks_twice_a_call_is_refused_at_its_first_call():
    class Recycling(Toy):
        def forward(self, x, timestep):
            return super().forward(super().forward(x, timestep), timestep)

    model = Recycling().requires_grad_(False)
    with torch.no_grad(), pytest.raises(RuntimeError, match="called block 0 after block 3"):
        loop(model, SKIP, [lambda: model(noise(1, 5, 8), 1.0)] * 2)


def kv_cache(module, cls):
    return getattr(importlib.import_module(f"diffusers.models.transformers.transformer_{module}"), cls)(BLOCKS)


def glm_write():
    caches = kv_cache("glm_image", "GlmImageKVCache")
    caches.set_mode("write")
    return {"kv_caches": caches}


def far_write():
    layers = [{name: torch.zeros(2, 1, HEADS, 8, HEAD) for name in ("full_cache", "compressed_cache")}] * BLOCKS
    flag = {"num_cached_chunks": 0, "is_cache_step": True}
    return {"kv_cache": layers, "kv_cache_flag": flag, "chunk_partition": [FRAMES_FIRST[1]]}


def mode(name, *cache):
    return lambda: {"kv_cache_mode": name} | ({"kv_cache": kv_cache(*cache)} if cache else {"num_ref_tokens": 2})


REFINER = ("sana_wm_refiner", "SanaWMRefinerKVCache")
WRITERS = [
    ("AnyFlowFARTransformer3DModel", far_write),
    ("Flux2Transformer2DModel", mode("extract")),
    ("GlmImageTransformer2DModel", glm_write),
    ("QwenImage21Transformer2DModel", mode("extract", "qwenimage21", "QwenImage21KVCache")),
    ("SanaWMLTX2RefinerTransformer3DModel", mode("capture_pre_rope", *REFINER)),
    ("SanaWMLTX2RefinerTransformer3DModel", mode("inject_and_capture_post_rope", *REFINER)),
    ("WanAnimate2Transformer3DModel", mode("extract", "wan_animate_2", "WanAnimate2KVCache")),
]


@pytest.mark.parametrize("config", [SKIP, DBCacheConfig(speedup=2)], ids=["threshold", "speedup"])
@pytest.mark.parametrize(("name", "inputs"), WRITERS, ids=[name for name, _ in WRITERS])
def test_calls_that_write_a_kv_cache_compute(name, inputs, config):
    subject = Subject(name)
    _, counts, stats = loop(subject.model, config, [lambda: subject.old(**inputs())] * 8)
    assert counts == [BLOCKS] * 8
    assert {decision.reason for decision in stats.decisions} == {"writes a cache"}
