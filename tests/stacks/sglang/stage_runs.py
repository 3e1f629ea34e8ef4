"""Runs the denoising stages of the pipelines whose encoders and VAEs cannot be built small.

The stage, its model, its scheduler and the plugin's hooks are the real ones. The prompt's embedding is noise.

python -m tests.stacks.sglang.stage_runs OUTCOMES.pt [STAGE ...]
"""

import copy
import logging
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from subjects.cases import TEXT
from subjects.weights import noise
from tests.stacks import families
from tests.stacks.sglang import minimax_h3, native
from tests.stacks.sglang.native import find

STEPS = 24
BLOCKS = 4
OWN = "runtime.pipelines_core.stages.model_specific_stages."
EULER = "runtime.models.schedulers.scheduling_flow_match_euler_discrete:FlowMatchEulerDiscreteScheduler"
PI_FLOW = "runtime.models.schedulers.kandinsky6_piflow:PiflowScheduler"
WAYS = {
    "off": {"enable_cache_dit": False},
    "default": {},
    "nothing skipped": {"cache_dit_params": {"speedup": 1}},
    "speedup": {"cache_dit_params": {"speedup": 3}},
    "last step unplanned": {"cache_dit_params": {"plan": "111".ljust(STEPS, "0")}},
    "fewer steps": {"enable_cache_dit": False, "num_inference_steps": STEPS // 3},
}
KANDINSKY = {"model_dim": 32, "ff_dim": 32, "time_dim": 32, "axes_dims": (4, 6, 6), "num_visual_blocks": BLOCKS}


@dataclass
class Subject:
    stage: Any
    blocks: torch.nn.ModuleList
    fields: Callable[[int], dict]  # of a new request with so many steps
    result: Callable[[Any], list[torch.Tensor]] = lambda batch: [batch.latents]
    ends_step: str = "check_cancelled"  # the stage's method that the loop calls after each step


def use_config(server_args, name):
    server_args.pipeline_config = find(f"configs.pipeline_configs.{name}")()
    return server_args.pipeline_config


def kandinsky6(server_args, policy_points=1):
    config = use_config(server_args, "kandinsky6:Kandinsky6TI2VAPipelineConfig")
    config.dit_precision = "fp32"
    config.dit_config.arch_config = type(config.dit_config.arch_config)(
        **KANDINSKY,
        in_text_dim=TEXT,
        in_text_dim2=TEXT,
        num_text_blocks=1,
        out_visual_dim=16 * policy_points,
        out_audio_dim=20 * policy_points,
    )
    config.vae_config.arch_config.spatial_compression_ratio = 8
    model = native.build("dits.kandinsky6:Kandinsky6Transformer3DModel", config=config.dit_config, hf_config={})
    scheduler = find(EULER)(shift=5.0) if policy_points == 1 else find(PI_FLOW)(n_grid=policy_points)

    def fields(steps):
        own = copy.deepcopy(scheduler)
        own.set_timesteps(steps)
        return {
            "scheduler": own,
            "timesteps": own.timesteps,
            "latents": torch.cat([noise(1, 2, 8, 8, 16), torch.zeros(1, 2, 8, 8, 17)], dim=-1),
            "audio_latents": noise(1, 12, 20),
            "prompt_embeds": [noise(1, 5, TEXT)],
            "pooled_embeds": [noise(1, TEXT)],
            "prompt_attention_mask": [torch.ones(1, 5)],
            "negative_prompt_embeds": [noise(1, 5, TEXT, seed=1)],
            "neg_pooled_embeds": [noise(1, TEXT, seed=1)],
            "negative_attention_mask": [torch.ones(1, 5)],
            "guidance_scale": 4.0 if policy_points == 1 else 1.0,
        }

    stage = find(OWN + "kandinsky6.denoising:Kandinsky6DenoisingStage")(model, scheduler)
    return Subject(stage, model.visual_transformer_blocks, fields, lambda batch: [batch.latents, batch.audio_latents])


def kandinsky6_sr(server_args):
    """Two batches of tiles."""
    config = use_config(server_args, "kandinsky6_sr:Kandinsky6SRPipelineConfig")
    arch = config.dit_config.arch_config = type(config.dit_config.arch_config)(
        **KANDINSKY, visual_cond=True, sr_scale_factor={"512": [1.0, 2.0, 2.0]}
    )
    model = native.build("dits.kandinsky6_sr:Kandinsky6SRTransformer3DModel", config=config.dit_config, hf_config={})
    scheduler = find(EULER)(shift=5.0)
    specs = find(OWN + "kandinsky6_sr.run_spec")
    tiling = {"tiling_scale": 2, "tiles_batch_size": 1, "tile_min_overlap": 0}

    def fields(steps):
        extra = {
            specs.SR_SAMPLING_SPEC_KEY: specs.build_sampling_spec(
                arch=arch, seed=0, num_steps=steps, scheduler=scheduler, **tiling
            ),
            specs.SR_DIT_SPEC_KEY: specs.build_dit_spec(model),
            specs.SR_CHUNKS_KEY: [noise(1, 2, 8, 8, 9, seed=seed) for seed in (0, 1)],
        }
        return {"extra": extra}

    stage = find(OWN + "kandinsky6_sr.stages:Kandinsky6SRDenoisingStage")(model, scheduler)
    return Subject(stage, model.visual_transformer_blocks, fields, lambda batch: batch.extra[specs.SR_DENOISED_KEY])


def flux3(server_args, flow_map=False):
    config = use_config(server_args, "flux3_image:Flux3ImagePipelineConfig")
    config.dit_config = find("configs.pipeline_configs.flux3_image:flux3_image_dit_config")(
        context_in_dim=TEXT,
        hidden_size=32,
        num_attention_heads=2,
        axes_dim=(4, 4, 4, 4),
        depth=1,
        depth_single_blocks=BLOCKS,
        flow_map=flow_map,
    )
    model = native.build("dits.flux3_image:Flux3ImageDiT", torch.bfloat16, config=config.dit_config)
    channels = {"image": 128, "image_cond": 128, "text": TEXT}
    package = SimpleNamespace(
        dit=SimpleNamespace(flow_map=flow_map, in_channels=channels, image_rope_scale=0.5),
        sampler=SimpleNamespace(alpha=3.0),
    )

    def fields(steps):
        texts = [(noise(length, TEXT).bfloat16(), torch.zeros(length, 4, dtype=torch.long)) for length in (3, 5)]
        extra = {"flux3_text": texts[-1:] if flow_map else texts, "flux3_condition": None}
        return {"extra": extra, "guidance_scale": 1.0 if flow_map else 4.0}

    return Subject(find(OWN + "flux3_image:Flux3ImageDenoiseStage")(model, package), model.single_blocks, fields)


def hunyuan_image3(server_args):
    config = use_config(server_args, "hunyuan_image3:HunyuanImage3PipelineConfig")
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": BLOCKS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "attention_head_dim": 32,
        "intermediate_size": 32,
        "vocab_size": 320,
        "num_experts": 1,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "patch_embed_hidden_dim": 32,
    }
    config.dit_config.update_model_arch(sizes)
    model = native.build(
        "dits.hunyuan_image3:HunyuanImage3ForCausalMM", torch.bfloat16, config=config.dit_config, hf_config=sizes
    )
    tokenizer = families.qwen_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    special = ["<boi>", "<eoi>", "<img>", "<cfg>", "<timestep>", "<img_size_64>", "<img_ratio_0>", "<joint_img_sep>"]
    tokenizer.add_tokens(special, special_tokens=True)
    module = find(OWN + "hunyuan_image3.ar_stage")
    picture = module.ImageInfo("gen_image", 64, 64, token_width=4, token_height=4, base_size=64, ratio_index=0)
    stage = module.HunyuanImage3AR(
        ar_model=model,
        vae=None,
        tokenizer=tokenizer,
        processor=SimpleNamespace(build_gen_image_info=lambda _: picture),  # it is code in the checkpoint
        scheduler=find(EULER)(shift=3.0),
        model_path="",
        vision_model=None,
        vision_aligner=None,
    )
    params = find("configs.sample.hunyuan_image3:HunyuanImage3SamplingParams")
    return Subject(stage, model.model.layers, lambda _: {"sampling_params": params(), "system_prompt": "none"})


def h3_stage(server_args, **options):
    model = minimax_h3.transformer(use_config(server_args, "minimax_h3:MiniMaxH3PipelineConfig"))
    stage = find(OWN + "minimax_h3:MiniMaxH3DenoisingStage")(model, **options)
    stage.verify_input = stage.verify_output = lambda *_: find(
        "runtime.pipelines_core.stages.validators:VerificationResult"
    )()
    return stage


def h3_extra(**state):
    text = {"hidden_states": noise(5, minimax_h3.PROMPT_WIDTH).bfloat16(), "text_len": 5}
    text["text_token_tags"] = torch.ones(5, dtype=torch.long)
    return {"minimax_h3_text_embeddings": {"positive": text}, "minimax_h3_denoise_state": state}


def shifted(steps, shift):
    even = torch.linspace(1, 0, steps + 1)
    return (shift * even / (1 + (shift - 1) * even)).tolist()


def h3_image(server_args):
    """Its server insists on FlashAttention. It has an output layer for each step, which are all alike here."""
    stage = h3_stage(server_args)
    last = stage.transformer.final_layer
    layers = {name: weight for name, weight in last.named_parameters() if "_out." in name}
    last._pdd_heads = {name: weight.expand(STEPS, *weight.shape) for name, weight in layers.items()}

    def forward(batch, server_args):
        stage._run_image_loop(batch, None, server_args)
        return batch

    def fields(steps):
        return {
            "sigmas": shifted(steps, 3),
            "raw_latent_shape": (1, 24, 1, 8, 8),
            "extra": h3_extra(latent_h=8, latent_w=8, initial_video_rows=noise(16, 96)),
        }

    stage._forward_native = forward
    return Subject(stage, stage.transformer.blocks, fields, ends_step="step_profile")


def h3_video(server_args, quality="lossless", **options):
    stage = h3_stage(server_args, **options)

    def fields(steps):
        rows = {"initial_video_rows": noise(128, 96), "initial_audio_rows": noise(128, 32)}
        extra = h3_extra(latent_t=8, latent_h=8, latent_w=8, audio_t=64, **rows)
        extra["minimax_h3_sigmas"] = {"video": shifted(steps, 12), "audio": shifted(steps, 3)}
        shapes = {"raw_latent_shape": (1, 24, 8, 8, 8), "raw_audio_latent_shape": (2, 32, 64)}
        return {"extra": extra, "quality": quality, **shapes}

    return Subject(stage, stage.transformer.blocks, fields, lambda batch: [batch.latents, batch.audio_latents])


def exact_v(x, sigma):
    """What a model would give that was trained on values about -1 and 1. Random weights know no sigma."""
    variance = sigma**2 + 0.1 * (1 - sigma) ** 2
    mean = torch.tanh(x * (1 - sigma) / variance)
    x0 = mean + 0.1 * (1 - sigma) * (x - (1 - sigma) * mean) / variance
    return (x - x0) / sigma


def h3_exact(server_args):
    """The model's outputs are replaced, so that the video and the audio are two flows apart from each other."""

    def output(call, buffer, positions):
        rows = call[positions]["position_ids"]
        return -exact_v(call[buffer][0, rows], 1 - call["unique_timesteps"][call["inverse_indices"][rows], None])

    def replace_outputs(model, args, call, outputs):
        return output(call, "x", "img_pos_for_infer_output_info"), output(call, "audio_x", "audio_pos_info")

    subject = h3_video(server_args)
    subject.stage.transformer.register_forward_hook(replace_outputs, with_kwargs=True)
    return subject


def h3_pixels(server_args):
    """pi-H3 makes its pixels from the last call's features. Its pixel head needs a GPU, so they are the result."""
    subject = h3_video(server_args, dwd_output=True)
    subject.stage.transformer.dwd_norm_out = lambda features, *_: features
    subject.stage.transformer.decode_dwd_pixels = lambda features, _: features
    subject.result = lambda batch: [batch.extra["minimax_h3_dwd_pixels"]]
    return subject


SUBJECTS = {
    "h3": h3_video,
    "h3 exact": h3_exact,
    "h3 high quality": lambda server_args: h3_video(server_args, quality="high"),  # a server allows it only on H200s
    "h3 image": h3_image,
    "h3 pixels": h3_pixels,
    "kandinsky6": kandinsky6,
    "kandinsky6 pi-flow": lambda server_args: kandinsky6(server_args, policy_points=3),
    "kandinsky6 sr": kandinsky6_sr,
    "flux3": flux3,
    "flux3 flow map": lambda server_args: flux3(server_args, flow_map=True),
    "hunyuan_image3": hunyuan_image3,
}


def start(stage, server_args):
    """Through SGLang's `build_pipeline`, which the plugin has hooked."""
    info = SimpleNamespace(pipeline_cls=mock.Mock(__name__="", return_value=SimpleNamespace(stages=[stage])))
    with mock.patch.object(find("registry"), "get_model_info", return_value=info):
        find("runtime.pipelines_core:build_pipeline")(server_args)


def run(subject, server_args, way):
    """One request's result, the blocks that it ran in each step, and the plugin's log."""
    blocks = [0]
    lines = []

    def count_block(*_):
        blocks[-1] += 1

    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("dbcache").addHandler(handler)
    hooks = [block.register_forward_pre_hook(count_block) for block in subject.blocks]
    setattr(subject.stage, subject.ends_step, lambda *_: blocks.append(0))

    fields = {"sampling_params": find("configs.sample.sampling_params:SamplingParams")(), "prompt": "a cat", "seed": 0}
    fields |= {"negative_prompt": "", "height": 64, "width": 64, "num_inference_steps": STEPS}
    fields |= way
    batch = find("runtime.pipelines_core.schedule_batch:Req")(**fields | subject.fields(fields["num_inference_steps"]))
    try:
        result = subject.result(subject.stage(batch, server_args))
    finally:
        logging.getLogger("dbcache").removeHandler(handler)
        for hook in hooks:
            hook.remove()
    return {"result": result, "blocks": blocks[:-1], "lines": lines}


def main(path, *names):
    find("runtime.platforms.plugins:apply_plugin_hooks")()
    server_args = native.start_runtime(model_path="MiniMaxAI/MiniMax-H3", disable_autocast=True)
    logging.getLogger("dbcache").setLevel(logging.INFO)
    ways = WAYS if "DBCACHE_ENABLED" in os.environ else {"default": {}}
    outcomes = {}
    for name in names or SUBJECTS:
        try:
            subject = SUBJECTS[name](server_args)
            start(subject.stage, server_args)
            outcomes[name] = {way: run(subject, server_args, fields) for way, fields in ways.items()}
        except Exception:
            outcomes[name] = traceback.format_exc()  # so that only this stage's tests fail
    torch.save(outcomes, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
