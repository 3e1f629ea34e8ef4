"""What each pipeline of diffusers needs beyond its signatures, to be built small by `subjects.pipelines`."""

import re
from dataclasses import dataclass, field

import diffusers
import torch

from subjects import cases, parts
from subjects.builders import STEPS, picture
from subjects.cases import MASK, PROMPT, TEXT, WORDS, each
from subjects.weights import noise

SIDE = 32
PICTURE, CLIP = picture(SIDE), [picture(SIDE, frame) for frame in range(5)]
OMIT = object()


@dataclass
class Recipe:
    model: dict = field(default_factory=dict)  # the denoiser's config, over that of its case
    call: dict = field(default_factory=dict)
    parts: dict = field(default_factory=dict)  # a component's config, with its class as "kind"; or its builder
    attributes: dict = field(default_factory=dict)  # set on the pipeline
    config: dict = field(default_factory=dict)  # the pipeline's own
    blocks: dict = field(default_factory=dict)  # whether a modular pipeline keeps a block, where that is unusual


def channels(into, out_of=None, **config):
    return Recipe({"in_channels": into, "out_channels": out_of or into} | config)


def model(**config):
    return Recipe(model=config)


def call(**arguments):
    return Recipe(call=arguments)


def having(**components):
    return Recipe(parts=components)


def scheduler(kind, **config):
    return having(scheduler={"kind": f"{kind}Scheduler"} | config)


def setting(**attributes):
    return Recipe(attributes=attributes)


def configured(**config):
    return Recipe(config=config)


def without(block):
    return Recipe(blocks={block: False})


def returning(**results):
    """Fixed embeddings in place of a method that needs a large encoder, where the call cannot be given them."""
    return Recipe(attributes={name: lambda *_, result=result, **__: result for name, result in results.items()})


def side(pixels):
    return call(height=pixels, width=pixels)


def signed(**embeddings):
    """The prompt's embeddings, and other ones for the negative prompt."""
    negatives = {name: value.flip(-1) if value.is_floating_point() else value for name, value in embeddings.items()}
    return call(**embeddings, **{f"negative_{name}": value for name, value in negatives.items()})


def deep_vae(**config):
    """For pipelines that scale every picture to a megapixel: shrinking it 64 times keeps the tokens few."""
    depth = {"dim_mult": [1] * 7, "temperal_downsample": [False] * 6, "num_res_blocks": 0, "base_dim": 2}
    return having(vae=depth | config)


def _chroma_without_guidance():
    """The inpainting pipeline reads a key of the config that the model's class does not declare."""
    transformer = cases.denoiser("ChromaTransformer2DModel", in_channels=16, out_channels=16)
    transformer.register_to_config(guidance_embeds=False)
    return transformer


def _packed_prompt(prompt, grid_h, grid_w, device, **_):
    """Ideogram 4.6's `encode_prompt` without its large encoder. The negative prompt is shorter, as a real one is."""
    words = WORDS if prompt == "red" else 2
    layout = diffusers.Ideogram46Pipeline._prepare_ids([words], [[]], grid_h, grid_w, words, device)
    return noise(1, words, TEXT, seed=words), None, *layout, words


TEXTUAL = call(prompt="a red circle", negative_prompt="a circle", prompt_embeds=OMIT, negative_prompt_embeds=OMIT)
LISTED = call(prompt_embeds=list(PROMPT), negative_prompt_embeds=list(-PROMPT))
FLOW_UNIPC = scheduler("UniPCMultistep", prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
# Random weights that predict the noise blow the latent up, and clipping then hides every other effect.
V_DDIM = scheduler("DDIM", prediction_type="v_prediction", clip_sample=False)
FLOW_DPM = scheduler("DPMSolverMultistep", prediction_type="flow_prediction", use_flow_sigmas=True)
SEEING = having(image_encoder=parts.image_encoder, image_processor=parts.image_processor)
SIGLIP = having(image_encoder=parts.image_encoder, feature_extractor=parts.image_processor)
DEEP_KL = {"block_out_channels": (2,) * 7, "layers_per_block": 1}
DEEP_KL |= {"down_block_types": ("DownEncoderBlock2D",) * 7, "up_block_types": ("UpDecoderBlock2D",) * 7}
WAN_LATENT = {"z_dim": 16, "latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
TWO_STAGES = {"stages": 2, "stage_range": [0, 0.5, 1], "gamma": 0.3}
SIGMAS = [1 - step / STEPS for step in range(STEPS)]
WORD_IDS = torch.arange(WORDS)[None] % 8
CONNECTED = signed(
    connector_prompt_embeds=PROMPT, connector_audio_prompt_embeds=PROMPT, connector_attention_mask=MASK.long()
)

# Every entry whose pattern matches the start of a pipeline's name applies, in this order.
RECIPES = {
    "AceStep": [TEXTUAL, call(audio_duration=1.0, negative_prompt=OMIT), channels(12)],
    "Allegro": [scheduler("EulerAncestralDiscrete"), call(num_frames=8)],
    "Anima": [
        channels(16),
        having(text_conditioner=each(TEXT, "source_dim target_dim model_dim") | {"target_vocab_size": 8}),
        signed(qwen_prompt_embeds=PROMPT, qwen_attention_mask=MASK, t5_input_ids=WORD_IDS, t5_attention_mask=MASK),
    ],
    "AnyFlowFAR": [call(chunk_partition=[1, 2], num_frames=9, negative_prompt_embeds=OMIT, guidance_scale=1.0)],
    "Bria(Pipe|Fibo[PE])|Chroma|ErnieImage|Flux[A-Z]|Ideogram4|Krea2|LongCatImage|Ovis|VisualCloze": [channels(16)],
    "BriaFibo[PE]": [TEXTUAL, model(joint_attention_dim=2 * TEXT, text_encoder_dim=TEXT), channels(4)],
    "BriaFiboEdit": [call(prompt='{"edit_instruction": "red"}')],
    "BriaFibo2": [signed(prompt_embeds=noise(1, 2, WORDS, TEXT)), channels(16)],
    "Chroma": [signed(prompt_attention_mask=MASK.float())],
    "ChromaInpaint": [having(transformer=_chroma_without_guidance)],
    "ChronoEdit": [channels(12, 4, image_dim=TEXT), SEEING],
    "CogVideoX": [scheduler("CogVideoXDDIM", prediction_type="v_prediction", timestep_spacing="trailing")],
    "CogVideoXPipe": [call(use_dynamic_cfg=True)],
    "CogVideoX(Fun|Image)|CogView4Control|HunyuanSkyreels|LucyEdit": [channels(8, 4)],
    "Cosmos": [having(safety_checker=parts.NoGuardrail)],
    "Cosmos2[TV]": [scheduler("FlowMatchEulerDiscrete", use_karras_sigmas=True)],
    "Cosmos(2_5|3Omni)": [FLOW_UNIPC],
    "Cosmos(2?VideoToWorld|2_5)": [channels(5, 4)],
    "Cosmos(Text|Video)": [call(num_frames=9)],
    "Cosmos3Distilled": [configured(distilled_sigmas=SIGMAS), call(num_inference_steps=OMIT)],
    "Cosmos3OmniPipe": [TEXTUAL, call(max_sequence_length=OMIT)],
    "Cosmos3.*Modular": [call(cond_input_ids=[3, 4, 5], uncond_input_ids=[3, 5])],
    "DiT": [V_DDIM, call(class_labels=[1], output_type="np")],
    "EasyAnimateInpaint": [
        channels(9, 4),
        call(video=noise(1, 3, 5, SIDE, SIDE).sigmoid(), mask_video=torch.full((1, 1, 5, SIDE, SIDE), 255.0)),
    ],
    "Echo|LTX25?Modular": [CONNECTED],
    "LTX25?Modular": [call(batch_size=1, dtype=torch.float32)],
    "ErnieImageModular|ZImage": [LISTED],
    "FluxControl(Img|Inp|Pipe)": [channels(32, 16)],
    "FluxControlNet": [having(controlnet={"num_layers": 1, "num_single_layers": 1})],
    "FluxFill|VisualCloze": [channels(288, 16)],
    "Flux2": [channels(16, axes_dims_rope=(2, 4, 4, 2))],
    "Flux3Distilled": [model(flow_map=True)],
    "GlmImage": [call(prior_token_ids=torch.arange(4)[None])],
    "Helios": [side(64), call(num_frames=5, num_latent_frames_per_chunk=2, history_sizes=[4, 2, 1])],
    "Helios(Pipe|Modular)": [scheduler("Helios", stages=1, stage_range=[0, 1])],
    "HeliosPyramid": [call(pyramid_num_inference_steps_list=[STEPS] * 2), scheduler("Helios", **TWO_STAGES)],
    "HeliosPyramidDistilled": [scheduler("HeliosDMD", **TWO_STAGES)],
    "HiDream": [signed(prompt_embeds_llama3=noise(cases.BLOCKS, 1, 3, TEXT)), setting(default_sample_size=4)],
    "HunyuanDiT": [scheduler("DDPM", prediction_type="v_prediction", clip_sample=False)],
    "HunyuanDiTControlNet": [model(**cases.CASES["HunyuanDiT2DModel"].config, transformer_num_layers=8)],
    "HunyuanImageRefiner": [channels(16, 8, patch_size=(1, 1, 1), rope_axes_dim=(4, 4, 4))],
    "HunyuanVideo15|Motif|PAN2": [channels(9, 4)],
    "HunyuanVideo15Image": [SIGLIP, setting(target_size=64)],
    "HunyuanVideoFramepack": [SIGLIP, side(64), call(image=PICTURE, latent_window_size=2)],
    "HunyuanVideoImageToVideo": [model(image_condition_type="token_replace")],
    "Ideogram4(Pipe|Modular)": [call(guidance_schedule=[3.0] * STEPS)],
    "Ideogram4Pipe": [
        call(prompt="red", max_sequence_length=16),
        returning(_get_text_encoder_hidden_states=[noise(1, 16, TEXT)]),
    ],
    "Ideogram46?Modular": [call(text_features=PROMPT, text_lengths=[WORDS])],
    "Ideogram46": [configured(min_image_side=SIDE)],
    "Ideogram46Pipe": [
        call(prompt="red", negative_prompt="", guidance_scale=3.0),
        setting(encode_prompt=_packed_prompt),
    ],
    "Ideogram46Modular": [without("snapback")],
    "JoyImageEditPipe": [deep_vae(scale_factor_spatial=64)],
    "JoyImageEditPlus": [TEXTUAL, call(image=OMIT), returning(encode_prompt_multiple_images=(PROMPT, MASK.long()))],
    "Kandinsky5": [signed(prompt_cu_seqlens=torch.tensor([0, WORDS]))],
    "Kandinsky5.2I": [setting(resolutions=[(SIDE, SIDE)])],
    "Kandinsky5I2I": [model(visual_cond=True)],
    "Kandinsky5I2V": [call(num_frames=33)],
    "Kandinsky6SR": [
        call(video=[picture(64)], resolution_scale=2, output_type="pt"),
        setting(transformer_tile_sizes=[(128, 128)]),
    ],
    "Kandinsky6TI2VA": [having(audio_vae={}, vocoder={"upsample_initial_channel": 64}), call(image=OMIT)],
    "KandinskyS2V": [
        without("vae_encoder"),
        call(reference_latents=noise(1, 4, 4, 4), audio_embeds=noise(128, 4), num_chunks=1),
        signed(prompt_embeds=PROMPT[0]),
        call(output="latent_chunks"),
    ],
    "KandinskyS2VDistilled": [model(out_visual_dim=40)],
    "Krea2": [signed(prompt_embeds=noise(1, WORDS, 2, TEXT), prompt_embeds_mask=MASK)],
    "Latte": [V_DDIM, call(video_length=2), channels(4, 8)],
    "LongCatAudio": [TEXTUAL, call(audio_duration_s=1.0)],
    "LongCatImage": [TEXTUAL, having(text_processor=parts.processor), returning(_encode_prompt=PROMPT)],
    "LongCatImage[EP]": [channels(64)],
    "LongCatImagePipe": [call(enable_prompt_rewrite=False)],
    "LongCatImageEdit": [having(vae=DEEP_KL | {"latent_channels": 16})],
    "LTX|Echo|SanaWM": [call(height=64, width=64, num_frames=9)],
    "Echo": [model(vae_scale_factors=(8, 32, 32))],
    "LTX2DFR": [model(use_keyframes_abs_pos_embedding=True), call(num_frames=17, sigmas=SIGMAS)],
    "LTX2DFRTemporal": [
        having(temporal_latent_upsampler={"spatial_upsample": False, "temporal_upsample": True}),
        call(latents=noise(1, 4, 3, 2, 2), keyframes_latents=noise(1, 4, 1, 2, 2), keyframe_positions=[16]),
        call(audio_latents=noise(1, 2, 18, 2)),
    ],
    "LTX2ImageToVideo": [call(image_crf=0)],
    "LTXCondition": [call(image=PICTURE, frame_index=0)],
    "LTXI2VLong": [scheduler("LTXEulerAncestralRF"), call(sigmas=[*SIGMAS, 0.0])],
    "LucyEdit": [call(video=CLIP)],
    "MiniMaxH3|PH3|PikaH3|PImageOSS": [
        without("vae_encoder"),
        model(in_channels=24, audio_in_channels=32, patch_size=(1, 2, 2)),
        call(text_token_tags=torch.ones(WORDS).long()),
    ],
    # diffusers 0.44 raises an expired deprecation unless the schedulers' config sets this.
    "MiniMaxH3Image|PH3|PikaH3|PImageOSS": [
        having(**each({"shift_provided_sigmas": False}, "scheduler audio_scheduler"))
    ],
    "MiniMaxH3Image": [call(min_generation_area=SIDE * SIDE)],
    "MiniMaxH3Modular|PikaH3": [call(num_frames=124), having(transformer_ref=None)],
    "MiniMaxMusic3": [
        call(frame_hiddens=noise(1, 4, TEXT), output="latent_chunks"),
        having(condition_encoder=each(TEXT, "condition_hidden_dim out_dim") | {"num_condition_layers": 1}),
    ],
    "Mochi": [call(num_frames=7)],
    "Motif": [scheduler("FlowMatchEulerDiscrete")],
    "MotifVideoImage": [model(image_embed_dim=TEXT), having(text_encoder=parts.seeing_text_encoder), SIGLIP],
    "NucleusMoE|QwenImage[A-Z]": [channels(16, 4)],
    "PixArt": [scheduler("DPMSolverMultistep"), channels(4, 8)],
    "QwenImage21Pipe": [having(processor=parts.processor)],
    "QwenImage21.*Modular": [signed(image_pad_mask=~MASK)],
    "QwenImageControlNetInpaint|StableDiffusion3ControlNetInpaint": [call(control_mask=PICTURE)],
    "QwenImageControlNetInpaint": [model(extra_condition_channels=4)],
    "StableDiffusion3ControlNetInpaint": [model(extra_conditioning_channels=1)],
    "QwenImage(Edit|Layered)": [deep_vae(), side(512), call(image=PICTURE)],
    "QwenImageLayeredPipe": [side(OMIT), call(layers=1, output_type="pt"), returning(get_image_caption=None)],
    "Sana(Pipe|Control|PAG|Sprint)": [side(128)],
    "Sana(Pipe|Control|Video)": [FLOW_DPM],
    "Sana(Video|ImageToVideo)": [having(vae={"kind": "AutoencoderKLWan"}), call(frames=5)],
    "SanaSprint": [scheduler("SCM"), call(intermediate_timesteps=None), model(guidance_embeds=True)],
    "SanaWM": [call(image=PICTURE, c2w=torch.eye(4).repeat(9, 1, 1).numpy(), intrinsics=[32.0, 32.0, 16.0, 16.0])],
    "SkyReels|Wan": [FLOW_UNIPC],
    "SkyReelsV2ImageToVideo": [SEEING, channels(12, 4, image_dim=TEXT)],
    "SkyReelsV2DiffusionForcingVideo": [call(overlap_history=5, num_frames=9, base_num_frames=17)],
    "StableAudioPipe": [model(global_states_input_dim=2 * TEXT)],
    "StableAudio3": [call(duration=1.0)],
    "StableAudio3(Audio|Inpaint)": [call(audio=noise(1, 2, 32))],
    "StableAudio3Inpaint": [call(mask_start_seconds=0.25, mask_end_seconds=0.75), model(local_add_cond_dim=5)],
    "StableDiffusion3Inpaint": [channels(16), having(vae={"latent_channels": 16})],
    "VisualCloze": [
        call(task_prompt="a red circle", content_prompt="a circle", prompt_embeds=OMIT, pooled_prompt_embeds=OMIT),
        call(image=[[PICTURE, PICTURE], [PICTURE, None]], generator=torch.default_generator),
        having(resolution=SIDE, text_encoder=parts.pooling_text_encoder),
    ],
    "VisualClozePipe": [call(upsampling_height=SIDE, upsampling_width=SIDE, upsampling_strength=0.9)],
    "WanImageToVideo": [channels(12, 4)],
    "Wan(22)?Modular": [channels(16)],
    "Wan(22)?Image2Video": [channels(36, 16), having(vae=WAN_LATENT)],
    "WanImage2Video": [model(image_dim=TEXT), call(image_embeds=PROMPT)],
    "Wan22Vace": [
        channels(16, vace_in_channels=96),
        having(transformer={"kind": "WanVACETransformer3DModel"}, vae=WAN_LATENT),
        call(video=CLIP),
    ],
    "WanAnimate2": [
        FLOW_DPM,
        call(output="segment_frames"),
        model(in_dim=36, out_dim=16),
        Recipe(blocks={"image_encoder": True}),
        having(vae=WAN_LATENT, image_encoder=lambda: parts.image_encoder(224)),
        call(image=PICTURE, driving_video=CLIP, segment_frame_length=5, prompt_ref_embeds=PROMPT),
    ],
    "WanAnimatePipe": [SEEING, call(image=PICTURE, pose_video=CLIP, face_video=CLIP, segment_frame_length=5)],
    "WanVACE": [model(vace_in_channels=72)],
    "ZImageControlNet": [having(controlnet={"control_layers_places": [0, 2], "control_in_dim": 4})],
    "ZImageControlNetInpaint": [having(controlnet={"control_layers_places": [0, 2], "control_in_dim": 9})],
    "ZImageOmni": [call(prompt_embeds=[list(PROMPT)], negative_prompt_embeds=[list(-PROMPT)])],
}


def recipe_of(name):
    whole = Recipe()
    for pattern, recipes in RECIPES.items():
        for recipe in recipes if re.match(pattern, name) else ():
            for section, values in vars(recipe).items():
                getattr(whole, section).update(values)
    return whole
