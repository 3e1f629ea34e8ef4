"""LoRA, quantized weights and IP-Adapter: the model changes under a cache that stays on."""

import peft
import pytest
import torch
from optimum import quanto

from dbcache import DBCacheConfig, enable_cache
from subjects.builders import TEXT, flux
from subjects.weights import noise
from tests.runs import cached_run, each_rule, run


def names(model):
    return list(model.state_dict()), [(name, type(module).__name__) for name, module in model.named_modules()]


def lora_weights():
    model = flux()[0].transformer
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return {f"transformer.{name}": weight for name, weight in peft.get_peft_model_state_dict(model).items()}


@each_rule
def test_a_lora_is_loaded_scaled_fused_and_removed(config):
    changes = [
        lambda pipe: pipe.load_lora_weights(lora_weights(), adapter_name="style"),
        lambda pipe: pipe.set_adapters("style", 0.5),
        lambda pipe: pipe.fuse_lora(components=["transformer"], lora_scale=3.0),
        lambda pipe: (pipe.unfuse_lora(components=["transformer"]), pipe.unload_lora_weights()),
    ]
    pipe, call = flux()
    enable_cache(pipe, config)
    results = [run(pipe, call)]
    for count, change in enumerate(changes, 1):
        change(pipe)
        fresh, _ = flux()
        for earlier in changes[:count]:
            earlier(fresh)
        assert names(pipe.transformer) == names(fresh.transformer)
        results.append(run(pipe, call))
        assert results[-1] == cached_run(lambda fresh=fresh: (fresh, call), config)
        assert results[-1] != results[-2]
    torch.testing.assert_close(results[-1].output, results[0].output, rtol=0, atol=1e-4)


@each_rule
def test_a_lora_scale_given_with_the_call(config):
    pipe, call = flux()
    enable_cache(pipe, config)
    pipe.load_lora_weights(lora_weights(), adapter_name="style")
    scaled = run(pipe, call | {"joint_attention_kwargs": {"scale": 0.5}})
    assert scaled != run(pipe, call)
    pipe.set_adapters("style", 0.5)
    assert scaled == run(pipe, call)


def quantize(pipe, call):
    quanto.quantize(pipe.transformer, weights=quanto.qint8)
    quanto.freeze(pipe.transformer)
    assert pipe.transformer.transformer_blocks[1].attn.to_q.weight._data.dtype == torch.int8


def store_in_fp8(pipe, call):
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert pipe.transformer.transformer_blocks[1].attn.to_q.weight.dtype == torch.float8_e4m3fn


def add_ip_adapter(pipe, call):
    model, projection = pipe.transformer, {"proj.weight": noise(4 * TEXT, 8), "proj.bias": noise(4 * TEXT)}
    projection |= {"norm.weight": torch.ones(TEXT), "norm.bias": torch.zeros(TEXT)}
    attention = {
        f"{block}.to_{name}_ip.{kind}": 0.1 * noise(*shape, seed=block)
        for block in range(len(model.transformer_blocks))
        for name in "kv"
        for kind, shape in (("weight", (model.inner_dim, TEXT)), ("bias", (model.inner_dim,)))
    }
    model._load_ip_adapter_weights({"image_proj": projection, "ip_adapter": attention})
    call["ip_adapter_image_embeds"] = call["negative_ip_adapter_image_embeds"] = [noise(1, 1, 8)]


@each_rule
@pytest.mark.parametrize("change", [quantize, store_in_fp8, add_ip_adapter])
def test_a_changed_model_is_equal_at_threshold_zero_and_close_when_cached(change, config):
    (pipe, call), (twin, twin_call) = flux(), flux()
    cache = enable_cache(pipe, config)
    before = run(pipe, call)
    change(pipe, call)
    change(twin, twin_call)
    plain, cached = run(twin, twin_call), run(pipe, call)
    assert cached != before
    assert cached.blocks == cache.stats.blocks_run < 0.8 * plain.blocks
    assert (cached.output - plain.output).norm() < 0.1 * plain.output.norm()
    assert names(pipe.transformer) == names(twin.transformer)
    enable_cache(pipe, DBCacheConfig(threshold=0))
    assert run(pipe, call) == plain
