"""An SGLang plugin for the tests. It feeds the trained models their prompts, and writes down what each request did."""

import functools
import inspect
import os
import sys
import types
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import narrow
import torch

from dbcache.demo.vocabulary import TEXT_DIM, TEXT_LENGTH, word_ids

RUNTIME = "sglang.multimodal_gen.runtime."
STAGE = RUNTIME + "pipelines_core.stages.denoising.DenoisingStage."
LTX2_STAGE = RUNTIME + "pipelines_core.stages.model_specific_stages.ltx_2.denoising.LTX2DenoisingStage."
H3_STAGE = RUNTIME + "pipelines_core.stages.model_specific_stages.minimax_h3.stages.denoising.MiniMaxH3DenoisingStage."
LTX2_MODEL = RUNTIME + "models.dits.ltx_2.LTX2VideoTransformer3DModel."
ROTARY = "sglang.srt.layers.rotary_embedding.base"
TRAINED = ("WanTransformer3DModel", "FluxTransformer2DModel")
BLOCK_LISTS = ("blocks", "transformer_blocks", "single_transformer_blocks", "double_blocks", "layers")

blocks_run = torch.zeros((), dtype=torch.int64)
graphs_run = torch.zeros((), dtype=torch.int64)
watched = set()
record = {}


def register():
    from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType

    HookRegistry.register(STAGE + "_prepare_denoising_loop", begin, HookType.BEFORE)
    for stage in STAGE, LTX2_STAGE:
        HookRegistry.register(stage + "_run_denoising_step", count_step, HookType.AROUND)
        HookRegistry.register(stage + "_finalize_denoising_loop", write, HookType.AFTER)
    HookRegistry.register(H3_STAGE + "forward", begin, HookType.BEFORE)
    HookRegistry.register(H3_STAGE + "_profile_denoising_step", count_h3_step, HookType.AROUND)
    HookRegistry.register(H3_STAGE + "forward", write_h3, HookType.AFTER)
    HookRegistry.register(
        RUNTIME + "pipelines.diffusers_pipeline.DiffusersExecutionStage.forward", watch_diffusers, HookType.AROUND
    )
    for name, widths in narrow.WIDTHS.items():
        HookRegistry.register(name, functools.partial(build_narrow, widths), HookType.AROUND)
    HookRegistry.register(RUNTIME + "models.dits.minimax_h3._modulate_gate", gate_in_place, HookType.AROUND)
    HookRegistry.register(LTX2_MODEL + "prepare_prompt_kv", count_prompt_cache, HookType.BEFORE)
    HookRegistry.register(RUNTIME + "layers.usp.pack_qkv_destination_major_cpu", pack_for_ranks, HookType.REPLACE)
    # LTX-2 passes its first frame through a video codec, which is not installed.
    codec = RUNTIME + "pipelines_core.stages.image_encoding.LTX2ImageEncodingStage._apply_video_codec_compression"
    HookRegistry.register(codec, lambda frame, crf: frame, HookType.REPLACE)
    # As on Blackwell, FLUX.2's blocks return their last addition undone.
    HookRegistry.register(RUNTIME + "models.dits.flux_2._defer_gated_residual", lambda *three: three, HookType.REPLACE)
    # The packed exchange is a Triton kernel. The plain one runs over gloo.
    HookRegistry.register(RUNTIME + "layers.usp._can_use_packed_qkv_a2a_4d", lambda *_, **__: False, HookType.REPLACE)
    HookRegistry.register(
        RUNTIME + "server_args.server_args.ServerArgs._adjust_parallelism", keep_ranks, HookType.AROUND
    )
    HookRegistry.register(RUNTIME + "utils.torch_compile.build_torch_compile_kwargs", trace_only, HookType.AROUND)
    HookRegistry.register(ROTARY + ".RotaryEmbedding.__init__", use_plain_rotation, HookType.BEFORE)
    # Layerwise offloading expects these of a device.
    torch.cpu.current_device, torch.cpu.empty_cache = lambda: 0, lambda: None


def use_plain_rotation(*_, **__):
    """Otherwise Qwen-VL's rotary embedding imports a kernel of vLLM's, which it never calls."""
    sys.modules[ROTARY]._is_cpu = True


def pack_for_ranks(q, k, v, ranks, out):
    """In place of a kernel that is not installed. Each rank gets its heads of every row."""
    return out.copy_(torch.cat([q, k, v], dim=-1).unflatten(1, (ranks, -1)).transpose(0, 1))


def gate_in_place(add_gated, x, *args, allow_inplace=True, **kwargs):
    """As on a GPU, MiniMax-H3's blocks write to their inputs."""
    result = add_gated(x, *args, **kwargs)
    return x.copy_(result) if allow_inplace else result


def build_narrow(widths, init, vae, **arguments):
    narrow.with_widths(init, widths)(vae, **arguments)


def trace_only(build, **given):
    """Inductor fails on the VAE on a CPU. The cache meets only the tracing, which is left as it is."""
    from sglang.multimodal_gen.runtime.layers import layernorm

    # These fallbacks, which a GPU does not take, are compiled themselves. Traced again, they lose their `self`.
    for norm in layernorm._ScaleResidualNormScaleShift, layernorm._NormScaleShift:
        norm.forward_native = inspect.unwrap(norm.forward_native)
    return {name: value for name, value in build(**given).items() if name != "mode"} | {"backend": run_traced}


def run_traced(graph, inputs):
    def run(*args):
        graphs_run.add_(1)
        return graph(*args)

    return run


def keep_ranks(adjust, server_args):
    """On a CPU, SGLang leaves the guidance ranks out when it counts them all."""
    ranks = server_args.num_gpus
    adjust(server_args)
    server_args.num_gpus = ranks


def embed(prompt, like):
    """What the bundled models' own text encoder gives."""
    words = torch.zeros(1, TEXT_LENGTH, TEXT_DIM)
    for place, word in enumerate(word_ids(prompt)):
        words[0, place, word] = 1
    return words.to(like)


def is_ours(batch):
    return not (batch.is_warmup or batch.extra.get("server_internal_prewarm"))


def feed_prompt(batch):
    prompt = batch.prompt if is_ours(batch) else ""
    batch.prompt_embeds[-1] = embed(prompt, batch.prompt_embeds[-1])
    if batch.do_classifier_free_guidance:
        batch.negative_prompt_embeds[-1] = embed("", batch.prompt_embeds[-1])
    if len(batch.prompt_embeds) == 2:  # FLUX
        batch.pooled_embeds[0] = batch.prompt_embeds[-1].sum(1)
        batch.prompt_seq_lens[-1] = [TEXT_LENGTH]


def add_perturbed_guidance(batch):
    """LTX-2.3's guidance, from the small model's fourth block on. The video API has no fields for it."""
    from sglang.multimodal_gen.configs.sample.ltx_2 import LTX23SamplingParams

    name = "ltx2_stage1_guider_params"
    batch.extra[name] = LTX23SamplingParams(video_stg_blocks=[3], audio_stg_blocks=[3]).build_request_extra()[name]


def count_prompt_cache(*_):
    record["prompt_caches"] += 1


def begin(stage, batch, server_args):
    if type(stage.transformer).__name__ in TRAINED:
        feed_prompt(batch)
    if "with STG" in str(batch.prompt):
        add_perturbed_guidance(batch)
    for model in {stage.transformer, stage.transformer_2} - {None} - watched:
        watched.add(model)
        for name in BLOCK_LISTS:
            for block in getattr(model, name, ()):
                block.register_forward_pre_hook(count_block)
    if not (is_ours(batch) and batch.extra.get("witnessed")):  # a second stage adds to the first one's record
        noise = None if batch.latents is None else batch.latents.clone()
        record.update(noise=noise, blocks=[], graphs=0, offloaded=0, prompt_caches=0)
    batch.extra["witnessed"] = True


def count_block(block, args):
    blocks_run.add_(1)


def count_step(run_step, *args):
    with counting():
        run_step(*args)


@contextmanager
def count_h3_step(step_context, *args, **kwargs):
    with counting(), step_context(*args, **kwargs):
        yield


@contextmanager
def counting():
    blocks = int(blocks_run)
    graphs = int(graphs_run)
    yield
    record["blocks"].append(int(blocks_run) - blocks)
    record["graphs"] += int(graphs_run) - graphs
    # An offloaded weight is left as a placeholder of one value.
    matrices = (weight for model in watched for name, weight in model.named_parameters() if name.endswith("q.weight"))
    record["offloaded"] = max(record["offloaded"], sum(weight.numel() <= 1 for weight in matrices))


def write(_, stage, ctx, batch, server_args):
    save(batch, ctx.get("audio_latents"))


def write_h3(_, stage, batch, server_args):
    save(batch, batch.audio_latents)


def watch_diffusers(forward, stage, batch, server_args):
    """Its steps are not told apart."""
    pipe = stage.diffusers_pipe
    begin(types.SimpleNamespace(transformer=pipe.transformer, transformer_2=None), batch, server_args)
    with counting(), mock.patch.object(pipe.vae, "decode", wraps=pipe.vae.decode) as decode:
        forward(stage, batch, server_args)
    batch.latents = decode.call_args.args[0]
    save(batch, None)
    return batch


def save(batch, audio):
    if is_ours(batch):
        record.update(latents=batch.latents, audio=audio)
        torch.save(record, Path(os.environ["WITNESS_FOLDER"]) / f"rank{torch.distributed.get_rank()}.pt")
