"""A small build, and the inputs of one call, for each denoiser class of diffusers.

Most classes name their arguments alike, so `SIZES` and `INPUTS` give each name its small value once, and a
case lists only what its class does differently.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import diffusers
import torch
from diffusers.models.embeddings import get_2d_rotary_pos_embed_lumina

from subjects.weights import build, noise

BLOCKS, HEADS, HEAD, WIDTH, TEXT, CHANNELS = 6, 2, 12, 24, 16, 4
WORDS = 10  # more than the image's 8 tokens, so the main stream is not simply the largest


def each(value, names):
    return dict.fromkeys(names.split(), value)


SIZES = {
    **each(BLOCKS, "num_layers num_hidden_layers n_layers depth dit_depth num_visual_blocks"),
    **each(1, "num_refiner_layers n_refiner_layers num_text_blocks num_audio_blocks"),
    **each(HEADS, "num_attention_heads num_heads n_heads n_kv_heads num_kv_heads num_key_value_heads"),
    **each(HEADS, "num_cross_attention_heads audio_num_attention_heads"),
    **each(HEAD, "attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim"),
    **each(WIDTH, "hidden_size dim model_dim cross_attention_dim caption_projection_dim"),
    **each(WIDTH, "audio_cross_attention_dim"),
    **each(32, "intermediate_size ffn_dim ff_dim freq_dim time_embed_dim time_dim time_embed_hidden_dim"),
    **each(TEXT, "text_dim text_embed_dim joint_attention_dim caption_channels pooled_projection_dim"),
    **each(TEXT, "cap_feat_dim context_in_dim in_text_dim in_text_dim2"),
    **each(CHANNELS, "in_channels out_channels in_visual_dim out_visual_dim audio_in_channels"),
    **each(CHANNELS, "audio_out_channels in_audio_dim out_audio_dim"),
    **each((4, 4, 4), "axes_dims axes_dims_rope axes_dim_rope rope_axes_dim rope_dim rope_dim_list"),
    **each(8, "sample_size pos_embed_max_size condition_dim multiple_of vocab_size"),
    "rope_max_seq_len": 32,
}


def _ids(tokens, axes=3):
    return torch.arange(tokens)[:, None].expand(-1, axes).float()


def _long(*values):
    return torch.tensor(values)


def _ranges(*sizes):
    return [torch.arange(size) for size in sizes]


PROMPT, POOLED, MASK = noise(1, WORDS, TEXT, seed=1), noise(1, TEXT, seed=2), torch.ones(1, WORDS).bool()
INPUTS = {
    **each(torch.tensor([0.5]), "timestep timesteps t"),
    **each(POOLED, "pooled_projections pooled_embeds"),
    **each(MASK, "encoder_attention_mask encoder_mask"),
    **each(torch.ones(1, 2), "original_size target_size crop_coords"),
    "encoder_hidden_states": PROMPT,
    "img_ids": _ids(8),
    "txt_ids": _ids(WORDS),
    "text_rope_pos": torch.arange(WORDS),
    "return_dict": False,
}

# Latent shapes, each 8 tokens at the usual patch size.
TOKENS, SOUND, IMAGE, VIDEO = (1, 8, 4), (1, 4, 8), (1, 4, 4, 8), (1, 4, 2, 4, 4)
FRAMES_FIRST = CHANNELS_LAST = (1, 2, 4, 4, 4)


@dataclass(frozen=True)
class Case:
    latent: tuple[int, ...]
    config: dict = field(default_factory=dict)
    extra: dict | Callable = field(default_factory=dict)  # inputs, or a function of the model that gives them
    argument: str = "hidden_states"
    listed: bool = False  # the latent goes in as a list of samples


def taken(function, values):
    return {name: values[name] for name in inspect.signature(function).parameters if name in values}


def denoiser(name, **config):
    cls = getattr(diffusers, name)
    return build(cls, **taken(cls.__init__, SIZES) | CASES[name].config | config)


def make(name, **config):
    """The model, and `call(latent, **changes)`, which returns the model's output as it is."""
    case, model = CASES[name], denoiser(name, **config)
    inputs = taken(model.forward, INPUTS) | (case.extra(model) if callable(case.extra) else case.extra)

    @torch.no_grad()
    def call(latent, **changes):
        return model(**inputs | {case.argument: [latent] if case.listed else latent} | changes)

    return model, call


TWO_LISTS = {"num_layers": 3, "num_single_layers": 3}
GUIDED = {"guidance": torch.tensor([3.0])}
SINGLE_NORM = {"patch_size": 2, "norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000}
COG = {"sample_width": 4, "sample_height": 4, "sample_frames": 5, "max_text_seq_length": WORDS}
FLOW_MAP = {"timestep": torch.full((1, 2), 0.5), "r_timestep": torch.zeros(1, 2)}
GRID = {"num_frames": 2, "height": 2, "width": 2}
LLAMA = {
    "encoder_hidden_states_t5": PROMPT,
    "encoder_hidden_states_llama3": noise(BLOCKS, 1, 3, TEXT),
    "img_ids": None,
}
PACKED = {  # text, then the picture's 8 tokens, in one sequence
    "timestep_indices": torch.zeros(WORDS + 8).long(),
    "token_tags": _long(*[1] * WORDS, *[0] * 8),
    "position_ids": _ids(WORDS + 8),
    "text_indices": torch.arange(WORDS),
}
H3 = {"patch_size": (1, 1, 1), "rope_freq_dim": 2}


def _animate_2(model):
    """Fills the KV cache from a reference clip, as the pipeline does before its loop."""
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    shared = {
        "encoder_hidden_states": [PROMPT[0]],
        "condition_latents": [noise(*VIDEO[1:], seed=3)],
        "kv_cache": WanAnimate2KVCache(BLOCKS),
        "seq_len": 8,
        **each(_long([2, 2, 2]), "offset_grid_sizes reference_grid_sizes"),
    }
    model([noise(*VIDEO[1:], seed=4)], INPUTS["timestep"], kv_cache_mode="extract", **shared)
    with torch.compiler.set_stance("force_eager"):  # the model would compile this mask, for many seconds
        model.block_masks[2, 4] = model.create_mask(2, 4, "cpu")
    return shared | {"kv_cache_mode": "cached", "origin_len": 5, "origin_area": (32, 32)}


def _far(model):
    """The second chunk of a clip, which reads the first from the KV cache."""
    layer = dict.fromkeys(("full_cache", "compressed_cache"), (2, 1, HEADS, 8, HEAD))
    return FLOW_MAP | {
        "chunk_partition": [2, 2],
        "kv_cache": [{name: noise(*shape) for name, shape in layer.items()} for _ in model.blocks],
        "kv_cache_flag": {"num_cached_chunks": 1, "is_cache_step": False},
    }


def _refiner(model):
    coordinates = model.rope.prepare_video_coords(1, 2, 2, 2, "cpu")
    return {"video_rotary_emb": model.rope(coordinates, device="cpu")}


CASES = {
    "AceStepTransformer1DModel": Case(
        TOKENS,
        {"in_channels": 8, "audio_acoustic_hidden_dim": 4, "encoder_hidden_size": TEXT},
        {"timestep_r": torch.tensor([0.2]), "context_latents": noise(*TOKENS, seed=3)},
    ),
    "AllegroTransformer3DModel": Case(VIDEO, {"sample_height": 4, "sample_width": 4, "sample_frames": 2}),
    "AnyFlowFARTransformer3DModel": Case(FRAMES_FIRST, {}, _far),
    "AnyFlowTransformer3DModel": Case(FRAMES_FIRST, {}, FLOW_MAP),
    "AuraFlowTransformer2DModel": Case(
        IMAGE, {"num_mmdit_layers": 3, "num_single_dit_layers": 3, "pos_embed_max_size": 16}
    ),
    "BriaFibo2Transformer2DModel": Case(
        IMAGE,
        {"injection_layer_ids": (2,), "min_num_gist_tokens": 4, "max_num_gist_tokens": 4},
        {"encoder_hidden_states": noise(1, 2, WORDS, TEXT)},
    ),
    "BriaFiboTransformer2DModel": Case(
        TOKENS, TWO_LISTS | {"text_encoder_dim": TEXT}, {"text_encoder_layers": noise(BLOCKS, 1, WORDS, TEXT)}
    ),
    "BriaTransformer2DModel": Case(TOKENS, TWO_LISTS),
    "ChromaTransformer2DModel": Case(TOKENS, TWO_LISTS | {"approximator_hidden_dim": 16}),
    "ChronoEditTransformer3DModel": Case(VIDEO),
    "CogVideoXTransformer3DModel": Case(FRAMES_FIRST, COG | {"attention_head_dim": 16}),
    "CogView3PlusTransformer2DModel": Case(IMAGE),
    "CogView4Transformer2DModel": Case(IMAGE, {"rope_axes_dim": (8, 8)}),
    "ConsisIDTransformer3DModel": Case(FRAMES_FIRST, COG | {"attention_head_dim": 16}),
    "Cosmos3OmniTransformer": Case(
        VIDEO,
        {"latent_channel": 4, "patch_latent_dim": 16, "rope_axes_dim": (2, 2, 2)},
        {
            "input_ids": torch.arange(WORDS) % 8,
            "text_indexes": torch.arange(WORDS),
            "position_ids": _ids(WORDS + 8).T,
            "und_len": WORDS,
            "sequence_length": WORDS + 8,
            "vision_token_shapes": [(2, 2, 2)],
            **each(WORDS + torch.arange(8), "vision_sequence_indexes vision_mse_loss_indexes"),
            "vision_timesteps": torch.full((8,), 500.0),
            "vision_noisy_frame_indexes": _ranges(2),
        },
        argument="vision_tokens",
        listed=True,
    ),
    "CosmosTransformer3DModel": Case(VIDEO, {"adaln_lora_dim": 8, "max_size": (4, 8, 8), "concat_padding_mask": False}),
    "DiTTransformer2DModel": Case((1, 4, 8, 8), {}, {"class_labels": _long(1)}),
    "EasyAnimateTransformer3DModel": Case(VIDEO, {"patch_size": 2, "attention_head_dim": 16}),
    "ErnieImageTransformer2DModel": Case(
        (1, 4, 2, 4),
        {"ffn_hidden_size": 32, "text_in_dim": TEXT},
        {"text_bth": PROMPT, "text_lens": _long(WORDS)},
    ),
    "Flux2Transformer2DModel": Case(TOKENS, TWO_LISTS, GUIDED),
    "Flux3Transformer2DModel": Case(TOKENS, {"num_layers": 1, "num_single_layers": BLOCKS}),
    "FluxTransformer2DModel": Case(TOKENS, TWO_LISTS),
    "GlmImageTransformer2DModel": Case(
        IMAGE,
        {"prior_vq_quantizer_codebook_size": 8},
        {"prior_token_id": torch.arange(8)[None], "prior_token_drop": torch.zeros(1, 8).bool()},
    ),
    "HeliosTransformer3DModel": Case(VIDEO),
    "HiDreamImageTransformer2DModel": Case(
        IMAGE,
        TWO_LISTS
        | {"patch_size": 2, "caption_channels": [TEXT, TEXT], "text_emb_dim": TEXT}
        | {"max_resolution": (4, 8), "llama_layers": list(range(BLOCKS))},
        LLAMA,
    ),
    "HunyuanDiT2DModel": Case(
        IMAGE,
        {"patch_size": 2, "num_layers": 8, "use_style_cond_and_image_meta_size": False}
        | each(TEXT, "cross_attention_dim cross_attention_dim_t5")
        | each(WORDS, "text_len text_len_t5"),
        {"encoder_hidden_states_t5": PROMPT} | each(MASK, "text_embedding_mask text_embedding_mask_t5"),
    ),
    "HunyuanImageTransformer2DModel": Case((1, 4, 2, 4), TWO_LISTS | {"rope_axes_dim": (6, 6)}),
    "HunyuanVideo15Transformer3DModel": Case(
        VIDEO,
        {"patch_size": 2} | each(TEXT, "text_embed_2_dim image_embed_dim"),
        {"encoder_hidden_states_2": PROMPT, "encoder_attention_mask_2": MASK, "image_embeds": PROMPT},
    ),
    "HunyuanVideoFramepackTransformer3DModel": Case(
        (1, 4, 1, 8, 8),
        TWO_LISTS | {"has_image_proj": True, "image_proj_dim": TEXT, "has_clean_x_embedder": True},
        GUIDED
        | {"image_embeds": PROMPT, "indices_latents": torch.arange(1)}
        | each(noise(1, 4, 4, 8, 8), "latents_clean latents_history_2x latents_history_4x")
        | each(torch.arange(4), "indices_latents_clean indices_latents_history_2x")
        | {"indices_latents_history_4x": torch.arange(4)},
    ),
    "HunyuanVideoTransformer3DModel": Case(VIDEO, TWO_LISTS, GUIDED),
    "Ideogram4Transformer2DModel": Case(
        (1, WORDS, 4),
        {"adaln_dim": 8, "llm_features_dim": TEXT, "mrope_section": (2, 2, 2)},
        {
            "position_ids": _ids(WORDS)[None].long(),
            "segment_ids": torch.zeros(1, WORDS),
            "indicator": _long([3] * 2 + [2] * 8),
        },
    ),
    "Ideogram46Transformer2DModel": Case(
        (1, WORDS + 8, 4),
        {"adaln_dim": 8, "llm_features_dim": TEXT, "mrope_section": (2, 2, 2), "ref_in_channels": 16},
        {
            "position_ids": _ids(WORDS + 8)[None].long(),
            "segment_ids": None,
            "indicator": _long([3] * WORDS + [2] * 8),
        },
    ),
    "JoyImageEditPlusTransformer3DModel": Case((1, 8, 4, 1, 2, 2), {}, {"shape_list": [[(2, 2, 2)]]}),
    "JoyImageEditTransformer3DModel": Case(VIDEO),
    "Kandinsky5Transformer3DModel": Case(CHANNELS_LAST, {}, {"visual_rope_pos": _ranges(2, 2, 2)}),
    "Kandinsky6SRTransformer3DModel": Case(
        (1, 2, 8, 8, 9), {"axes_dims": (4, 6, 6), "model_dim": 32, "nabla_window": (1, 1, 1)}
    ),
    "Kandinsky6Transformer3DModel": Case(
        CHANNELS_LAST, {"visual_cond": False}, {"audio_hidden_states": noise(1, 12, 4, seed=3)}
    ),
    "KandinskyS2VTransformer3DModel": Case(
        CHANNELS_LAST,
        {"enable_framepack": False, "audio_inject_layers": (2,)},
        {
            "audio_hidden_states": noise(1, 8, 4, seed=3),
            "reference_hidden_states": noise(*CHANNELS_LAST, seed=4),
            "memory_hidden_states": [noise(*CHANNELS_LAST, seed=5)] * 3,
            **each(_ranges(2, 2, 2), "visual_rope_pos reference_rope_pos"),
            "memory_rope_pos": [_ranges(2, 2, 2)] * 3,
            "audio_rope_pos": torch.arange(8),
        },
    ),
    "Krea2Transformer2DModel": Case(
        TOKENS,
        each(TEXT, "text_hidden_dim text_intermediate_size")
        | each(2, "num_text_layers text_num_attention_heads text_num_key_value_heads"),
        {"encoder_hidden_states": noise(1, WORDS, 2, TEXT), "position_ids": _ids(WORDS + 8)},
    ),
    "LTX2VideoTransformer3DModel": Case(
        TOKENS,
        {},
        GRID
        | {"audio_hidden_states": noise(1, 12, 4, seed=3), "audio_num_frames": 12}
        | {"audio_encoder_hidden_states": PROMPT},
    ),
    "LTXVideoTransformer3DModel": Case(TOKENS, {}, GRID),
    "LatteTransformer3DModel": Case(
        VIDEO, SINGLE_NORM | {"video_length": 2, "sample_size": 4}, {"encoder_attention_mask": None}
    ),
    "LongCatAudioDiTTransformer": Case(
        TOKENS,
        {"dit_dim": WIDTH, "dit_heads": HEADS, "dit_text_dim": TEXT, "latent_dim": 4},
        {"attention_mask": torch.ones(1, 8).bool()},
    ),
    "LongCatImageTransformer2DModel": Case(TOKENS, TWO_LISTS),
    "Lumina2Transformer2DModel": Case(IMAGE),
    "LuminaNextDiT2DModel": Case(
        IMAGE,
        {"cross_attention_dim": TEXT},
        {"image_rotary_emb": get_2d_rotary_pos_embed_lumina(HEAD, 8, 8), "cross_attention_kwargs": {}},
    ),
    "MiniMaxH3ImageTransformer2DModel": Case(
        TOKENS, H3, PACKED | {"image_indices": WORDS + torch.arange(8), "pdd_step_index": 0}
    ),
    "MiniMaxH3Transformer3DModel": Case(
        (1, 6, 4),
        H3,
        PACKED
        | {"video_indices": WORDS + torch.arange(6), "audio_indices": WORDS + _long(6, 7)}
        | {"audio_hidden_states": noise(1, 2, 4, seed=3)},
    ),
    "MiniMaxMusic3Transformer1DModel": Case(
        (1, 4, WORDS), {"condition_dim": TEXT, "ff_inner_dim": 32, "rotary_dim": 4}
    ),
    "MochiTransformer3DModel": Case(VIDEO),
    "MotifVideoTransformer3DModel": Case(VIDEO, TWO_LISTS),
    "NucleusMoEImageTransformer2DModel": Case(
        TOKENS,
        {"num_experts": 2, "moe_intermediate_dim": 8, "capacity_factors": 1.0, "out_channels": 1}
        | {"attention_head_dim": 64, "axes_dims_rope": (16, 24, 24)},
        {"img_shapes": [(1, 2, 4)]},
    ),
    "OmniGenTransformer2DModel": Case(
        IMAGE,
        {"pad_token_id": 0, "rope_scaling": each([1.0] * 6, "short_factor long_factor")},
        {
            "input_ids": _long([1, 2, 3]),
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": torch.ones(1, 12, 12),
            "position_ids": torch.arange(12),
        },
    ),
    "OvisImageTransformer2DModel": Case(TOKENS, TWO_LISTS),
    "PAN2Transformer3DModel": Case(VIDEO),
    "PRXTransformer2DModel": Case(IMAGE, {"axes_dim": [6, 6]}),
    "PixArtTransformer2DModel": Case(IMAGE),
    "PriorTransformer": Case((1, TEXT), {"embedding_dim": TEXT, "num_embeddings": WORDS}, {"proj_embedding": POOLED}),
    "QwenImage21Transformer2DModel": Case(
        TOKENS, {}, {"img_shapes": [[(1, 2, 4)]], "img_mask": torch.arange(WORDS + 2)[None] >= WORDS}
    ),
    "QwenImageTransformer2DModel": Case(TOKENS, {"out_channels": 1}, {"img_shapes": [[(1, 2, 4)]]}),
    "SD3Transformer2DModel": Case(IMAGE),
    "SanaTransformer2DModel": Case((1, 4, 2, 4)),
    "SanaVideoTransformer3DModel": Case(VIDEO),
    "SanaWMLTX2RefinerTransformer3DModel": Case(TOKENS, {}, _refiner),
    "SanaWMTransformer3DModel": Case(
        (1, 4, 2, 2, 2),
        {"hidden_size": 32, "linear_head_dim": 16},
        {"encoder_hidden_states": PROMPT[:, None], "timestep": torch.full((1, 1, 2), 500.0)},
    ),
    "SkyReelsV2Transformer3DModel": Case(VIDEO),
    "StableAudio3DiTModel": Case(
        SOUND,
        {"io_channels": 4, "embed_dim": 64, "num_memory_tokens": 2} | each(TEXT, "cond_token_dim global_cond_dim"),
        {"global_hidden_states": POOLED},
    ),
    "StableAudioDiTModel": Case(
        SOUND,
        {"num_key_value_attention_heads": 1} | each(TEXT, "global_states_input_dim cross_attention_input_dim"),
        {"global_hidden_states": POOLED[None], "encoder_attention_mask": None},
    ),
    "WanAnimate2Transformer3DModel": Case(
        VIDEO[1:],
        {"in_dim": 8, "out_dim": 4, "dim": 48, "text_len": WORDS, "use_img_emb": False},
        _animate_2,
        listed=True,
    ),
    "WanAnimateTransformer3DModel": Case(
        (1, 12, 2, 4, 4),
        {"in_channels": 12, "latent_channels": 4, "image_dim": TEXT, "inject_face_latents_blocks": 2}
        | {"motion_encoder_channel_sizes": {"4": 4, "8": 4}}
        | each(8, "motion_encoder_size motion_style_dim motion_dim motion_encoder_dim")
        | {"face_encoder_hidden_dim": 8},
        {"pose_hidden_states": noise(1, 4, 1, 4, 4), "face_pixel_values": noise(1, 3, 4, 8, 8)},
    ),
    "WanTransformer3DModel": Case(VIDEO),
    "WanVACETransformer3DModel": Case(
        VIDEO,
        {"vace_layers": [0, 2, 5], "vace_in_channels": 4},
        {"control_hidden_states": noise(*VIDEO, seed=3)},
    ),
    "ZImageTransformer2DModel": Case((4, 1, 4, 8), {}, {"cap_feats": [PROMPT[0]]}, argument="x", listed=True),
}
