"""MiniMax-H3's VAEs have their widths in SGLang's code, not in a checkpoint. The tests make them narrow."""

VAES = "sglang.multimodal_gen.runtime.models.vaes."
WIDTHS = {
    VAES + "minimax_h3_video_vae.AutoencoderKLLegacy.__init__": {"ch": 32, "ch_mult": [1] * 6, "num_res_blocks": 1},
    VAES + "minimax_h3_audio_vae.DacAudioVAE.__init__": {"encoder_dim": 2, "latent_dim": 64, "decoder_dim": 128},
}


def with_widths(init, widths):
    return lambda vae, **arguments: init(vae, **arguments | widths)
