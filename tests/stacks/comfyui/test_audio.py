"""Video with audio: MiniMax-H3, whose audio has sigmas of its own."""

import pytest
import torch

from subjects import comfyui, flux_model
from subjects.comfyui import calls_of, sample_custom, sigmas_of
from subjects.weights import noise
from tests.stacks.comfyui.support import picture_psnr, with_node

from comfy.nested_tensor import NestedTensor  # isort: skip (the subjects have put ComfyUI on the path)
from comfy_extras.nodes_minimax_h3 import MiniMaxH3SigmaShift  # isort: skip

pytestmark = pytest.mark.stack


def run_h3(model, steps=20):
    start = NestedTensor([noise(1, 24, 2, 4, 4), noise(1, 32, 2, 6, seed=1)])
    conds = 2 * [[[noise(1, 3, 16, seed=2), {}]]]
    return sample_custom(model, start, sigmas_of(model, steps), "euler", conds).output.unbind()


@pytest.mark.parametrize("shifts", [None, (8.0, 1.5)], ids=["its own shifts", "those of its node"])
def test_each_stream_is_forecast_on_its_own_sigmas(shifts):
    """The network's two velocities are made constant. On the video's sigmas the audio's would grow sixteenfold."""
    model = comfyui.minimax_h3()
    last_layer = model.model.diffusion_model.final_layer
    last_layer.video_out.weight.zero_()
    last_layer.audio_out.weight.zero_()
    if shifts:
        model = MiniMaxH3SigmaShift.execute(model, *shifts)[0]
    with calls_of(model) as calls:
        result = run_h3(with_node(model, 2.0))
    assert len(calls) == 10
    torch.testing.assert_close(result, run_h3(model), atol=2e-5, rtol=0)


def test_both_streams_of_the_real_class_beat_fewer_steps():
    model = comfyui.minimax_h3()
    for ours, fewer, reference in zip(run_h3(with_node(model, 2.0)), run_h3(model, 10), run_h3(model), strict=True):
        assert picture_psnr(ours, reference) > picture_psnr(fewer, reference) + 5


@pytest.mark.parametrize("carries", [False, True], ids=["as in 0.30", "as in later versions"])
def test_a_trained_second_stream_leads_fewer_steps_and_keeps_its_level(carries):
    model = comfyui.flux_with_audio(carries)
    start = NestedTensor([noise(4, 24, 2, 8, 8), noise(4, 32, 2, 48, seed=1)])
    conds = comfyui.flux_conditioning(flux_model.PROMPTS[:4])

    def run(model, steps):
        video, audio = sample_custom(model, start, sigmas_of(model, steps), "euler", conds).output.unbind()
        return video, audio / (4 if carries else 1)

    with calls_of(model) as calls:
        cached = run(with_node(model, 2.0), 20)
    assert len(calls) == 10
    for ours, fewer, reference in zip(cached, run(model, 10), run(model, 20), strict=True):
        assert picture_psnr(ours, reference) > picture_psnr(fewer, reference) + 5
        torch.testing.assert_close(ours.flatten(1).std(1), reference.flatten(1).std(1), rtol=0.05, atol=0)
